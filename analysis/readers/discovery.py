"""Find the trace files among paths, folders, patterns and fsspec URLs."""

import glob
import os
import re
from collections.abc import Iterator

from ...common.errors import InputError
from ...common.locations import Locations, as_strings
from .reader import trace_of
from .source import is_url, unreachable

_PATTERN = re.compile(r"[*?\[]")
_UNFINISHED = (".tmp", ".part", ".partial", ".crdownload", "~")


def find_traces(paths: Locations) -> list[str]:
    """List each trace once. A named file is always listed; a folder is searched to any depth.

    A file that seems to be a damaged trace is listed too, so that reading it reports the damage.
    """
    given = as_strings(paths)
    if not given:
        raise InputError("no trace file or folder was given")
    found: dict[str, str] = {}
    for path in given:
        files = _list_url(path) if is_url(path) else _list_local(path)
        for file in [path] if files is None else _traces_among(files):
            found.setdefault(file if is_url(file) else os.path.realpath(file), file)
    if not found:
        raise InputError(f"{', '.join(given)}: no profiler traces found")
    return sorted(found.values(), key=_natural_order)


def _list_local(path: str) -> list[str] | None:
    """The files in a folder or matching a pattern. None if the path is a file itself."""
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


def _traces_among(files: list[str]) -> list[str]:
    names = {file: os.path.basename(file.partition("::")[0]).lower() for file in files}
    whole = (f for f, name in names.items() if name[:1] != "." and not name.endswith(_UNFINISHED))
    traces = {trace for file in whole if (trace := trace_of(file, even_damaged=True))}
    # `gunzip --keep` leaves one trace under two names.
    return sorted(trace for trace in traces if f"{trace}.gz" not in traces)


def _natural_order(path: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path)]
