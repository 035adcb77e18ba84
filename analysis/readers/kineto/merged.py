"""A file into which a tool has merged the traces of several ranks."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from .arguments import count
from .repair import DECODE_ERRORS

_RANK_IN_PROCESS = re.compile(r"(?i)(?<![a-z])rank[-_ ]?(\d{1,6})(?!\d)")
_SAYS_RANK = re.compile(rb'(?i:"pid"\s*:\s*"[^"]*rank)|"rank"')
_HEAD_BYTES = 1 << 15

decode_whole = msgspec.json.Decoder(list[dict[str, Any]]).decode


def names_ranks(block: bytes) -> bool:
    """Whether most of the timed events in this array say whose they are."""
    if not _SAYS_RANK.search(block, 0, _HEAD_BYTES):
        return False
    try:
        timed = [event for event in decode_whole(block) if "dur" in event]
    except DECODE_ERRORS:
        return False
    return 2 * sum(_stated_rank(event) is not None for event in timed) > len(timed)


class RankSorter:
    """An event that names no rank, such as a thread's name, goes with its process."""

    def __init__(self) -> None:
        self._processes: dict[str, int] = {}

    def split(self, events: list[dict[str, Any]]) -> Iterable[tuple[int, list[dict[str, Any]]]]:
        stated = [(_stated_rank(event), str(event.get("pid"))) for event in events]
        self._processes.update((process, rank) for rank, process in stated if rank is not None)
        by_rank: dict[int, list[dict[str, Any]]] = {}
        for event, (rank, process) in zip(events, stated, strict=True):
            if (rank := self._processes.get(process) if rank is None else rank) is not None:
                by_rank.setdefault(rank, []).append(event)
        return by_rank.items()


def _stated_rank(event: dict[str, Any]) -> int | None:
    arguments, process = event.get("args"), event.get("pid")
    rank = count(arguments.get("rank")) if isinstance(arguments, dict) else None
    if rank is None and isinstance(process, str) and (found := _RANK_IN_PROCESS.search(process)):
        rank = int(found[1])
    return rank if rank is None or rank < 1 << 20 else None
