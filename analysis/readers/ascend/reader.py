"""The Reader of Ascend profiles. Its parts are imported only once there is one to read."""

import re
from collections.abc import Iterator
from typing import Any

from ...summary import RankSummary
from ..source import head_of
from .layout import output_folder_of

# `export_chrome_trace` writes the timeline under any name. No other bare array quotes its times.
_TIMELINE = re.compile(rb'\s*\[\s*\{.{0,8192}?"ts"\s*:\s*"\d', re.DOTALL)


def trace_of(path: str, *, even_damaged: bool) -> str | None:
    if path.endswith(".html"):
        return None
    return output_folder_of(path) or (path if _TIMELINE.match(head_of(path)) else None)


def summarize(path: str) -> list[RankSummary]:
    from .folder import RankFiles
    from .reduce import summary_of

    trace = output_folder_of(path) or path
    return [summary_of(trace, RankFiles(trace).read())]


def read_events(path: str, rank: int | None = None) -> Iterator[list[dict[str, Any]]]:
    from ..kineto.reader import read_events as read_chrome_events
    from .folder import TIMELINE, RankFiles
    from .reduce import chrome_events

    files = RankFiles(output_folder_of(path) or path)
    timeline = files.find(TIMELINE)
    return read_chrome_events(timeline) if timeline else chrome_events(files.read())
