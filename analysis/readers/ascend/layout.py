"""Where an Ascend profile lies. This goes by paths alone, so it costs other traces nothing."""

import os
import posixpath
import re

from ..source import is_url

OUTPUT = "ASCEND_PROFILER_OUTPUT"
_INSIDE = (
    re.compile(rf"(.*/){OUTPUT}(?:/[^/]*)?\Z"),
    re.compile(r"(.*_ascend_(?:pt|ms))(?:/(?:(?:PROF_|FRAMEWORK).*|profiler_[^/]*)?)?\Z"),
)


def inner_path(path: str) -> str:
    """The first link of a chained URL, such as zip://rank0/x.json::s3://bucket/run.zip."""
    return path.partition("::")[0] if is_url(path) else path


def output_folder_of(path: str) -> str | None:
    """The ASCEND_PROFILER_OUTPUT of the rank to which a file or folder belongs."""
    inner = inner_path(path) if is_url(path) else os.path.abspath(path)
    for pattern in _INSIDE:
        if found := pattern.match(inner):
            return posixpath.join(found[1], OUTPUT) + _outer(path)
    return None


def rank_folder(trace: str) -> str | None:
    folder, name = posixpath.split(inner_path(trace))
    return folder + _outer(trace) if name == OUTPUT else None


def _outer(path: str) -> str:
    return path.removeprefix(inner_path(path))
