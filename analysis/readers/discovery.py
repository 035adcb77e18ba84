"""Find the traces among paths, folders, patterns, archives and fsspec URLs."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from ...common.errors import InputError
from ...common.locations import Locations, as_strings
from ...common.secrets import url_without_credentials
from .archives import ARCHIVE_NAME, is_archive, unpack
from .listing import list_files
from .reader import trace_of
from .source import is_url

_UNFINISHED = (".tmp", ".part", ".partial", ".crdownload", "~")


class FoundTraces(NamedTuple):
    names: dict[str, str]  # What to call each trace, by the address at which it can be read.
    unpacked: set[str]  # The addresses that exist on this machine only.
    damage: dict[str, str]  # What is wrong with an archive, by its name.


@contextmanager
def open_traces(paths: Locations) -> Iterator[FoundTraces]:
    """An archive is unpacked into a temporary folder. Its traces get names like run.zip/0.json."""
    found = FoundTraces({}, set(), {})
    with ExitStack() as stack:
        for path in find_traces(paths):
            # A worker elsewhere has another working directory.
            path = path if is_url(path) else os.path.abspath(path)
            name = url_without_credentials(path)
            if not is_archive(path):
                found.names[path] = name
                continue
            import tempfile

            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="stepwatch-"))
            damage = unpack(path, Path(folder))
            inside = sorted(_traces_among(list_files(folder) or []), key=_natural_order)
            found.names.update((each, name + each.removeprefix(folder)) for each in inside)
            found.unpacked.update(inside)
            if damage or not inside:
                found.damage[name] = damage or "holds no profiler traces"
        yield found


def find_traces(paths: Locations) -> list[str]:
    """List each trace once. A named file is always listed; a folder is searched to any depth.

    A file that seems to be a damaged trace is listed too, so that reading it reports the damage.
    A folder's archives are listed only if it has no traces: beside those, they are data or models.
    """
    given = as_strings(paths)
    if not given:
        raise InputError("no trace file or folder was given")
    found: dict[str, str] = {}
    for path in given:
        if (files := list_files(path)) is None:
            traces = [trace_of(path) or path]
        else:
            traces = _traces_among(files) or list(filter(ARCHIVE_NAME.search, files))
        for trace in traces:
            found.setdefault(trace if is_url(trace) else os.path.realpath(trace), trace)
    if not found:
        raise InputError(f"{', '.join(given)}: no profiler traces found")
    return sorted(found.values(), key=_natural_order)


def _traces_among(files: list[str]) -> list[str]:
    names = {file: os.path.basename(file.partition("::")[0]).lower() for file in files}
    whole = (f for f, name in names.items() if name[:1] != "." and not name.endswith(_UNFINISHED))
    traces = {trace for file in whole if (trace := trace_of(file, even_damaged=True))}
    # `gunzip --keep` leaves one trace under two names.
    return sorted(trace for trace in traces if not {f"{trace}.gz", f"{trace}.zst"} & traces)


def _natural_order(path: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path)]
