"""The length of a loader or a data set, where it has one."""

from typing import Any


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError, OverflowError):
        return None
