"""The Reader of torch.profiler's JSON files."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import msgspec

from ....common.errors import InputError
from ..source import is_url, read_text
from .reduce import summarize as summarize
from .repair import is_json
from .stream import TraceStream, starts_with_events

_SNIFF_BYTES = 1 << 16
_TRACE_KEY = re.compile(rb'"(?:traceEvents|deviceProperties|distributedInfo)"\s*:')
_OUR_OWN_FORMAT = re.compile(rb'\{\s*"format"\s*:\s*\d')  # Results, or a merged timeline.


def trace_of(path: str, *, even_damaged: bool) -> str | None:
    name = os.path.basename(path.partition("::")[0] if is_url(path) else path).lower()
    name_suffices = even_damaged and name.endswith((".json", ".json.gz"))
    if name_suffices and ".pt.trace." in name:
        return path
    try:
        with closing(read_text(path, Counter(), _SNIFF_BYTES)) as chunks:
            head = next(chunks, b"").lstrip()
    except InputError:
        head = b""
    found = starts_with_events(head) or (head.startswith(b"{") and _TRACE_KEY.search(head))
    damaged = name_suffices and not is_json(head)
    return path if (found or damaged) and not _OUR_OWN_FORMAT.match(head) else None


def read_events(path: str) -> Iterator[list[dict[str, Any]]]:
    with closing(TraceStream(str(path))) as stream:
        for events, _ in stream.blocks(msgspec.json.Decoder(list[dict[str, Any]]).decode):
            yield events
