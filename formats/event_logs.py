"""Finds the event logs of a run's ranks, and the stalls and crashes at their ends."""

import re
from collections.abc import Iterable

from ..common.grouping import group_by
from .events import FindingEvent
from .run_folder import RunFolder
from .stored import decode_events

_TAIL_BYTES = 32_768
_MOST_PARTS = 4
_TROUBLE = re.compile(rb'"kind": ?"(?:stall|culprit|recovered|crash)"')
_LOG = re.compile(r"rank-(\d+)(?:\.(\d+))?\.jsonl")


def logs_of(folder: RunFolder, run_id: str) -> list[list[str]]:
    """The parts of each rank's log, lowest rank first. Only a bucket holds more than one part."""
    found = filter(None, map(_LOG.fullmatch, folder.names(f"events/{run_id}")))
    parts = sorted((int(log[1]), int(log[2] or 0), f"events/{run_id}/{log[0]}") for log in found)
    return [[name for *_, name in own] for own in group_by(parts, lambda part: part[0]).values()]


def read_troubles(
    folder: RunFolder, logs: list[list[str]], most_files: int | None = None
) -> list[FindingEvent]:
    """By time. With `most_files` the longest are read, as a rank that is well writes little."""
    names = [name for parts in logs for name in parts[-_MOST_PARTS:]]
    if not names:
        return []
    subfolder = names[0].rpartition("/")[0]
    sizes = {f"{subfolder}/{name}": size for name, size in folder.sizes(subfolder).items()}
    names = sorted(filter(sizes.get, names), key=lambda name: -sizes[name])[:most_files]
    ends = [sizes[name] for name in names]
    # In one call, which an object store serves in parallel.
    tails = folder.fs.cat_ranges(
        list(map(folder.path, names)), [max(end - _TAIL_BYTES, 0) for end in ends], ends
    )
    events = []
    for name, tail in zip(names, tails, strict=True):
        if isinstance(tail, bytes) and _TROUBLE.search(tail):
            lines = list(filter(_TROUBLE.search, tail.split(b"\n")))
            events += decode_events(lines, folder.url(name))[0]
    findings = (event for event in events if isinstance(event, FindingEvent))
    return sorted(findings, key=lambda event: event.time)


def first_crash(findings: Iterable[FindingEvent]) -> FindingEvent | None:
    return next((finding for finding in findings if finding.kind == "crash"), None)
