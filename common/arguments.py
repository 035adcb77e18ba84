"""Checks for constructors. Each error quotes the value and says what is allowed."""

import math
import os
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from fsspec.core import split_protocol
from fsspec.registry import get_filesystem_class

from .secrets import url_without_credentials


def whole_number(name: str, value: object, least: int = 0) -> int:
    complaint = f"{name} must be a whole number of at least {least}, not {value!r}"
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(complaint)
    if int(value) < least:
        raise ValueError(complaint)
    return int(value)


def number(name: str, value: object, least: float = 0.0, *, above: bool = False) -> float:
    """A real number from `least` up, or strictly `above` it. Infinity is allowed."""
    bound = "above" if above else "of at least"
    complaint = f"{name} must be a number {bound} {least:g}, not {value!r}"
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(complaint)
    result = float(value)
    if math.isnan(result) or result < least or (above and result == least):
        raise ValueError(complaint)
    return result


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def one_of(name: str, value: object, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return value


def optional_callable(name: str, value: object) -> Any:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a callable or None, not {value!r}")
    return value


def optional_folder(name: str, value: object) -> str | None:
    """A local path or an fsspec URL whose filesystem is installed."""
    if value is None:
        return None
    shown = url_without_credentials(value) if isinstance(value, str) else value
    complaint = f"{name} must be a path, an fsspec URL or None, not {shown!r}"
    if not isinstance(value, str | os.PathLike):
        raise TypeError(complaint)
    folder = os.fsdecode(value)
    if not folder or "\0" in folder:
        raise ValueError(complaint)
    try:
        get_filesystem_class(split_protocol(folder.split("::")[0])[0] or "file")
    except (ValueError, ImportError) as error:
        raise ValueError(f"{complaint}: {error}") from None
    return folder
