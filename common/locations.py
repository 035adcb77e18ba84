"""Paths and fsspec URLs, as callers give them."""

import os
from collections.abc import Iterable

Location = str | os.PathLike[str]
Locations = Location | Iterable[Location]


def as_strings(given: Locations) -> list[str]:
    several = [given] if isinstance(given, str | os.PathLike) else given
    return [os.fspath(each) for each in several]
