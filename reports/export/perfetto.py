"""All ranks' traces as one timeline on one clock, for ui.perfetto.dev.

Events pass through in batches, so the size of the traces does not matter. Each rank gets
processes, threads and flow ids of its own, since the files' numbers collide.
"""

import itertools
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from isal import igzip

from ...analysis.readers.reader import reader_of
from ...formats.analysis import Analysis, RankResult, Window
from .target import folder_and_name

Event = dict[str, Any]

# Room before each window for what the profiler recorded before it. Perfetto drops negative times.
LEAD_US = 1_000_000.0
_COLLECTIVES_PID = 1


def write_perfetto(
    analysis: Analysis,
    target: str,
    progress: Callable[[int, int], object] | None = None,
    names: Mapping[str, str] | None = None,
) -> None:
    """Write the timeline to a path or URL, gzipped if its name ends in `.gz`.

    `names` has each trace's name in the analysis by its address, which may hold credentials or
    lie in an unpacked archive.
    """
    folder, name = folder_and_name(target)
    with tempfile.TemporaryDirectory(prefix="stepwatch-") as scratch:
        path = Path(scratch, "timeline")
        opener: Callable[[Path, str], Any] = igzip.open if name.endswith(".gz") else open
        with opener(path, "wb") as file:
            file.write(b'{"format":%d,"displayTimeUnit":"ms","traceEvents":[' % analysis.format)
            batches = filter(None, _batches(analysis, names or {}, progress))
            for place, batch in enumerate(batches):
                file.write((b",\n" if place else b"\n") + msgspec.json.encode(batch)[1:-1])
            file.write(b"\n]}\n")
        folder.put_file(name, path)


def _batches(
    analysis: Analysis, names: Mapping[str, str], progress: Callable[[int, int], object] | None
) -> Iterator[list[Event]]:
    """Windows follow one another, whatever time lay between them."""
    addresses = {name: address for address, name in names.items()}
    numbers = itertools.count(_COLLECTIVES_PID + 1)
    done, total = 0, sum(len(window.ranks) for window in analysis.windows)
    # A rank keeps its tracks from one window to the next.
    tracks: dict[tuple[str | None, int], _Tracks] = {}
    for index, window in enumerate(analysis.windows):
        start_us = round(max((own.end_us for own in tracks.values()), default=0)) + LEAD_US
        yield _collectives(window, start_us, numbers)
        ranks_in = Counter(rank.source for rank in window.ranks)
        for rank in window.ranks:
            own = tracks.setdefault((window.run_id, rank.rank), _Tracks(rank, numbers))
            address = addresses.get(rank.source, rank.source)
            only = rank.rank if ranks_in[rank.source] > 1 else None
            for events in reader_of(address).read_events(address, only):
                yield own.move(events, index, start_us, rank.shift_us)
            done += 1
            if progress:
                progress(done, total)
    yield _process_labels(_COLLECTIVES_PID, "stepwatch: costliest collectives")
    yield from (own.labels() for own in tracks.values())


class _Tracks:
    """One rank's processes and threads under new numbers, and what to call them."""

    def __init__(self, rank: RankResult, numbers: Iterator[int]) -> None:
        self.end_us = 0.0
        self._rank = rank
        self._numbers = numbers
        self._processes: dict[str, int] = {}
        self._threads: dict[tuple[str, str], tuple[int, int]] = {}
        self._names: dict[tuple[str, ...], str] = {}

    def move(
        self, events: list[Event], window: int, start_us: float, shift_us: float
    ) -> list[Event]:
        moved = []
        earliest = start_us - LEAD_US
        # The shift is in whole nanoseconds, so rounding moves a slice and those inside it alike.
        shift_us = round(shift_us, 3)
        for event in events:
            if event.get("ph") == "M":
                self._learn(event)
                continue
            time, length = _number(event.get("ts")), _number(event.get("dur"))
            if time is None:
                continue
            time = round(time + shift_us + start_us, 3)
            end = time + (length or 0.0)
            if end < earliest:
                continue
            event["ts"] = max(time, earliest)
            if length is not None:
                event["dur"] = length if time >= earliest else round(end - earliest, 3)
            self.end_us = max(self.end_us, end)
            event["pid"], event["tid"] = self._place(event)
            for key in ("id", "bind_id"):
                if key in event:
                    event[key] = _own_id(window, self._rank.rank, event[key])
            moved.append(event)
        return moved

    def _place(self, event: Event) -> tuple[int, int]:
        key = pid, _ = str(event.get("pid")), str(event.get("tid"))
        if key not in self._threads:
            if pid not in self._processes:
                self._processes[pid] = next(self._numbers)
            self._threads[key] = self._processes[pid], next(self._numbers)
        return self._threads[key]

    def _learn(self, event: Event) -> None:
        kind, args, pid = event.get("name"), event.get("args"), str(event.get("pid"))
        if not isinstance(args, dict):
            return
        if kind == "process_labels" and args.get("labels"):
            self._names[pid,] = str(args["labels"])
        elif kind == "process_name" and args.get("name"):
            self._names.setdefault((pid,), str(args["name"]))
        elif kind == "thread_name" and args.get("name"):
            self._names[pid, str(event.get("tid"))] = str(args["name"])

    def labels(self) -> list[Event]:
        host = f" on {self._rank.host}" if self._rank.host else ""
        labels = []
        for old, pid in self._processes.items():
            name = self._names.get((old,), old or "profiler")
            labels += _process_labels(pid, f"rank {self._rank.rank}{host}: {name}")
        for key, (pid, tid) in self._threads.items():
            args = {"name": self._names.get(key, key[1] or "profiler")}
            labels.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": args})
        return labels


def _process_labels(pid: int, name: str) -> list[Event]:
    return [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}},
        {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}},
    ]


def _collectives(window: Window, start_us: float, numbers: Iterator[int]) -> list[Event]:
    """Each collective as its wait and then its transfer; asynchronous slices, as they overlap."""
    events = []
    for each in window.collectives:
        arrived = start_us + each.start_us
        complete = arrived + each.longest_wait_us
        args = msgspec.structs.asdict(each)
        for name, begin, end in (
            (f"{each.operation}: waiting for rank {each.last_rank}", arrived, complete),
            (f"{each.operation}: transfer", complete, complete + each.transfer_us),
        ):
            common = {"name": name, "cat": "stepwatch", "id": next(numbers)}
            common |= {"pid": _COLLECTIVES_PID, "tid": _COLLECTIVES_PID}
            events.append({**common, "ph": "b", "ts": round(begin, 3), "args": args})
            events.append({**common, "ph": "e", "ts": round(end, 3)})
    return events


def _own_id(window: int, rank: int, old: object) -> int:
    """Perfetto takes only numbers as flow ids. A hash needs no table that grows with the trace."""
    number = old if isinstance(old, int) else zlib.crc32(str(old).encode())
    return hash((window, rank, number)) % 2**53


def _number(value: Any) -> float | None:
    try:
        return float(value)  # Some writers quote their times.
    except (TypeError, ValueError):
        return None
