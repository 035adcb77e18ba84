"""Tokens, and URLs that may hold one. They reach spawned ranks without entering a pickle."""

import os
import uuid
from dataclasses import dataclass

from ...runtime.progress.sink_errors import SinkError

_PREFIX = "STEPWATCH_SECRET_"


@dataclass(frozen=True)
class Secret:
    """The name of the environment variable that holds a value. Child processes inherit it."""

    variable: str

    @classmethod
    def hide(cls, value: str) -> "Secret":
        for variable, held in os.environ.items():
            if variable.startswith(_PREFIX) and held == value:
                return cls(variable)
        variable = _PREFIX + uuid.uuid4().hex.upper()
        os.environ[variable] = value
        return cls(variable)

    def reveal(self) -> str:
        if value := os.environ.get(self.variable, "").strip():
            return value
        if self.variable.startswith(_PREFIX):
            raise SinkError(
                "this sink was made in another process, and its URL and token are never pickled: "
                "make it in the process that trains, or in that one's parent"
            )
        raise SinkError(f"${self.variable} is not set")


def hide_argument(name: str, value: object) -> Secret | None:
    """Unlike other argument errors, this one does not quote the value."""
    if value is None:
        return None
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string or None, not a {type(value).__name__}")
    if not value.strip() or not value.strip().isprintable():
        raise ValueError(f"{name} must be one line of text (it is not quoted: it may be secret)")
    return Secret.hide(value.strip())
