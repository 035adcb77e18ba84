"""The Reader of torch.profiler's JSON files."""

import os
import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from ..source import head_of, is_url
from .merged import RankSorter, decode_whole
from .reduce import summarize as summarize
from .repair import is_json
from .stream import TraceStream, starts_with_events

_TRACE_KEY = re.compile(rb'"(?:traceEvents|deviceProperties|distributedInfo)"\s*:')
_OUR_OWN_FORMAT = re.compile(rb'\{\s*"format"\s*:\s*\d')  # Results, or a merged timeline.


def trace_of(path: str, *, even_damaged: bool) -> str | None:
    name = os.path.basename(path.partition("::")[0] if is_url(path) else path).lower()
    name_suffices = even_damaged and name.endswith((".json", ".json.gz", ".json.zst"))
    if name_suffices and ".pt.trace." in name:
        return path
    head = head_of(path).lstrip()
    found = starts_with_events(head) or (head.startswith(b"{") and _TRACE_KEY.search(head))
    damaged = name_suffices and not is_json(head)
    return path if (found or damaged) and not _OUR_OWN_FORMAT.match(head) else None


def read_events(path: str, rank: int | None = None) -> Iterator[list[dict[str, Any]]]:
    sorter = RankSorter()
    with closing(TraceStream(str(path))) as stream:
        for events, _ in stream.blocks(decode_whole):
            yield events if rank is None else dict(sorter.split(events)).get(rank, [])
