"""List the files under a path, a pattern or an fsspec URL."""

import glob
import os
import re
from collections.abc import Iterator

from .source import is_url, unreachable

_PATTERN = re.compile(r"[*?\[]")


def list_files(path: str) -> list[str] | None:
    """The files in a folder, to any depth, or matching a pattern. None if it is a file itself."""
    return _list_url(path) if is_url(path) else _list_local(path)


def _list_local(path: str) -> list[str] | None:
    if os.path.lexists(path) or not _PATTERN.search(path):
        try:
            os.stat(path)
            return list(_walk(path, set())) if os.path.isdir(path) else None
        except (OSError, ValueError) as error:
            raise unreachable(path, error) from error
    if not (matches := glob.glob(path, recursive=True)):
        raise unreachable(path, FileNotFoundError())
    return [file for match in matches for file in _walk(match, set())]


def _walk(path: str, seen: set[str]) -> Iterator[str]:
    if os.path.isfile(path):
        yield path
    elif os.path.isdir(path) and (real := os.path.realpath(path)) not in seen:
        seen.add(real)  # Links may form a loop.
        for name in sorted(os.listdir(path)):
            child = os.path.join(path, name)
            if not name.startswith(".") and (os.path.isfile(child) or os.access(child, os.R_OK)):
                yield from _walk(child, seen)


def _list_url(url: str) -> list[str] | None:
    import fsspec

    try:
        system, path = fsspec.core.url_to_fs(url)
        system.invalidate_cache()
        if system.isfile(path):
            return None
        roots = system.glob(path) if _PATTERN.search(path) else [path]
        names = [name for root in roots for name in system.find(root)]
        if not names and not system.exists(path):
            raise FileNotFoundError
        _, chained, outer = url.partition("::")  # As in zip://traces::s3://bucket/run.zip
        if chained and "://" in url.partition("::")[0]:
            return [f"{url.partition('://')[0]}://{name}::{outer}" for name in names]
        # Some file systems leave the host and the user out of the names that they list.
        if path and url.rstrip("/").endswith(tail := path.strip("/")):
            prefix = url.rstrip("/").removesuffix(tail)
            return [prefix + name.lstrip("/") for name in names]
        return [system.unstrip_protocol(name) for name in names]
    except Exception as error:  # Each file system raises its own client's errors.
        raise unreachable(url, error) from error
