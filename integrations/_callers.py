"""What a framework keeps from its callbacks, read from the call that is running them."""

import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any


def calling_locals(package: str, *functions: str) -> tuple[str, Mapping[str, Any]]:
    """The name and variables of the nearest caller among `package`'s `functions`, or ("", {})."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = frame.f_code.co_name
        if name in functions and frame.f_globals.get("__name__", "").startswith(f"{package}."):
            return name, frame.f_locals
        frame = frame.f_back
    return "", {}
