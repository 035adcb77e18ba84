"""Decode blocks of events into arrays, and keep only what a summary is made from."""

import math
import re
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from decimal import Decimal
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...arrays import split_by
from ...intervals import Floats, Intervals, Ints
from .arguments import Arguments, Identity
from .names import PHASES, Role, role_of
from .repair import DECODE_ERRORS
from .timeline import LONGEST_NAME, Longest, Stretches

BAD_TIMES = "skipped events whose times are impossible"
MOST_OPERATOR_INTERVALS = 250_000  # Without a limit for each thread, these would fill the memory.

_LATEST_US = 4e15  # The year 2096.
_LONGEST_TRACE_US = 10 * 86400e6  # Kineto gives a time of 0 to what it failed to time.
_EXACT_BELOW_US = 2.0**44  # Up to this time, a float64 is accurate to 2 ns.
_DECIMALS = re.compile(rb'"ts"\s*:\s*"?\d+\.0*[1-9]')
_NO_ARGUMENTS = msgspec.Raw(b"{}")
_REMEMBERED_NAMES = 50_000

ROW = np.dtype(
    [("start", "f8"), ("end", "f8"), ("thread", "i4"), ("mark", "i4"), ("id", "i8"), ("seq", "i8")]
)
Rows = NDArray[np.void]
T = TypeVar("T")


class TraceEvent(msgspec.Struct, gc=False):
    cat: str = ""
    name: str = ""
    tid: int | str | None = None
    ts: float = math.nan
    dur: float = math.nan  # Only complete events have one.
    args: msgspec.Raw = _NO_ARGUMENTS


class ExactStart(msgspec.Struct, gc=False):
    ts: Decimal = Decimal(0)


class EventMark(NamedTuple):
    """A name with its arguments. Most events of a training loop repeat an earlier one's."""

    role: Role
    name: str
    arguments: Arguments


class _Memo(dict[Any, int]):
    """Without `compute`, it numbers the keys from 0."""

    def __init__(self, compute: Callable[[Any], int] | None = None) -> None:
        self._compute = compute

    def __missing__(self, key: Hashable) -> int:
        self[key] = self._compute(key) if self._compute else len(self)
        return self[key]

    def of(self, keys: Iterable[Hashable]) -> Ints:
        return np.fromiter(map(self.__getitem__, keys), np.int64)


decode_events = msgspec.json.Decoder(list[TraceEvent], strict=False).decode
_decode_starts = msgspec.json.Decoder(list[ExactStart]).decode
_encode = msgspec.json.Encoder().encode


class Events:
    """All that has been kept so far. Times are whole nanoseconds since `reference_us`."""

    def __init__(self) -> None:
        self.notes: Counter[str] = Counter()
        self.count = 0
        self.reference_us: int | None = None  # Times counted from it are exact as float64.
        self.marks: list[EventMark] = []
        self.stretches: dict[Role, Stretches] = defaultdict(Stretches)
        self.operators: dict[int, Stretches] = defaultdict(  # By thread
            lambda: Stretches(MOST_OPERATOR_INTERVALS)
        )
        self.longest: dict[Role, Longest] = defaultdict(Longest)
        self.foreign: set[str] = set()  # Some of the categories that we cannot read.
        self.kernel_names = _Memo()
        self._unfamiliar: list[tuple[NDArray[np.int32], Floats, Floats]] = []  # Names and times.
        self.threads = _Memo()
        # Each grows as one piece. Many small ones would leave the heap full of holes.
        self._rows: dict[Role, bytearray] = defaultdict(bytearray)
        self._sorted: dict[Role, Rows] = {}
        self._roles = _Memo(lambda key: int(role_of(*key)))
        # No memo refers back to this object, so its arrays go as soon as it does.
        self._marks = _Memo(partial(_new_mark, self.marks))

    def rows(self, role: Role) -> Rows:
        """The events of a role that are kept one by one, by start and outermost first.

        Ask for them once all events have been added.
        """
        if role not in self._sorted:
            self._sorted[role] = rows = np.frombuffer(self._rows[role], ROW)
            order = np.lexsort((rows["id"], -rows["end"], rows["start"]))
            for name in ROW.names or ():
                rows[name] = rows[name][order]
        return self._sorted[role]

    def column(self, rows: Rows, value: Callable[[EventMark], object], dtype: Any) -> NDArray[Any]:
        """For each row, a value that depends only on its name and arguments."""
        marks = sorted(set(rows["mark"].tolist()))
        values = np.array([value(self.marks[mark]) for mark in marks], dtype)
        return values[np.searchsorted(marks, rows["mark"])]

    def has(self, role: Role) -> bool:
        return bool(self._rows[role])

    def unfamiliar_kernels(self) -> dict[str, Intervals]:
        """The starts and ends of each name's kernels, by start."""
        if not self._unfamiliar:
            return {}
        codes, starts, ends = map(np.concatenate, zip(*self._unfamiliar, strict=True))
        names, times = list(self.kernel_names), np.column_stack((starts, ends))
        parts = split_by(np.argsort(starts, kind="stable"), codes)
        return {names[codes[rows[0]]]: times[rows] for rows in parts}

    def add(self, events: list[TraceEvent], texts: list[bytes]) -> None:
        """`texts` are the arrays from which the events were decoded."""
        self.count += len(events)
        if len(self._roles) > _REMEMBERED_NAMES:
            self._roles.clear()
        roles = self._roles.of(map(attrgetter("cat", "name"), events))
        start, end = self._times(events, texts, roles)
        for role in map(Role, np.bincount(roles).nonzero()[0].tolist()):
            if role is Role.IGNORED:
                continue
            at = (roles == int(role)).nonzero()[0]
            if role is Role.FOREIGN:
                self.foreign.add(events[at[0]].cat[:LONGEST_NAME])
                continue
            if role is Role.UNFAMILIAR_KERNEL:
                names = self.kernel_names.of([events[index].name for index in at.tolist()])
                self._unfamiliar.append((names.astype(np.int32), start[at], end[at]))
                self.longest[Role.KERNEL].add(start[at], end[at], at, lambda i: events[i].name)
                continue
            if role in (Role.KERNEL, Role.MEMORY, Role.BLOCKED) or role in PHASES:
                self.stretches[role].add(start[at], end[at])
            if role is Role.OPERATOR:
                threads = self.threads.of([events[index].tid for index in at.tolist()])
                for thread in set(threads.tolist()):
                    own = at[threads == thread]
                    self.operators[thread].add(start[own], end[own])
            if role is Role.LAUNCH or role >= Role.STEP:
                self._add_rows(role, [events[index] for index in at.tolist()], start[at], end[at])
            elif role is not Role.BLOCKED:
                self.longest[role].add(start[at], end[at], at, lambda index: events[index].name)

    def _times(
        self, events: list[TraceEvent], texts: list[bytes], roles: Ints
    ) -> tuple[Floats, Floats]:
        """Starts and ends. Events without times lose their role."""
        ts = _floats([event.ts for event in events])
        dur = _floats([event.dur for event in events])
        timed = (np.abs(ts) < _LATEST_US) & ~np.isnan(dur) & (roles != 0)
        if self.reference_us is None and timed.any():
            self.reference_us = int(np.sort(ts[timed])[np.count_nonzero(timed) // 2])
        reference = self.reference_us or 0
        usable = (np.abs(ts - reference) < _LONGEST_TRACE_US) & (dur < _LONGEST_TRACE_US)
        if not usable.all():
            self.notes[BAD_TIMES] += int(np.count_nonzero(roles[~usable & ~np.isnan(dur)]))
            roles[~usable] = dur[~usable] = 0
            ts[~usable] = reference
        start = ts - reference
        if abs(reference) > _EXACT_BELOW_US and any(
            _DECIMALS.search(text, 0, 1 << 12) for text in texts
        ):
            exact = [each for text in texts for each in _decode_starts(text)]
            for index in roles.nonzero()[0].tolist():
                start[index] = exact[index].ts - reference
        start = np.rint(start * 1000)
        return start, start + np.rint(np.maximum(dur, 0) * 1000)

    def _add_rows(self, role: Role, events: list[TraceEvent], start: Floats, end: Floats) -> None:
        rows = np.full(len(events), -1, ROW)
        rows["start"], rows["end"] = start, end
        rows["thread"] = self.threads.of([event.tid for event in events])
        texts = [event.args for event in events]
        array = b"[%b]" % b",".join(texts)
        if role not in (Role.STEP, Role.CALL, Role.NCCL):
            identities = _decode_each(Identity, array, texts)
            field = "external_id" if role is Role.GLOO else "correlation"
            rows["id"] = _int64(list(map(attrgetter(field), identities)))
            rows["seq"] = _int64([identity.sequence for identity in identities])
        if role is not Role.LAUNCH:
            arguments = _decode_each(Arguments, array, texts)
            for event, own in zip(events, arguments, strict=True):
                if event.dur < 0:  # The event never ended.
                    own.finished = False
            names = [event.name for event in events]
            rows["mark"] = self._marks.of(zip(repeat(int(role)), names, map(_encode, arguments)))
        self._rows[role] += rows.tobytes()


def _new_mark(marks: list[EventMark], key: tuple[int, str, bytes]) -> int:
    role, name, encoded = key
    marks.append(EventMark(Role(role), name, msgspec.json.decode(encoded, type=Arguments)))
    return len(marks) - 1


def _decode_each(kind: type[T], array: bytes, texts: list[msgspec.Raw]) -> list[T]:
    """Decode each event's arguments. Those that do not fit count as none."""
    try:
        return msgspec.json.decode(array, type=list[kind], strict=False)  # type: ignore[valid-type]
    except DECODE_ERRORS:
        if len(texts) == 1:
            return [kind()]
    return [_decode_each(kind, b"[%b]" % bytes(text), [text])[0] for text in texts]


def _floats(numbers: list[float]) -> Floats:
    """Several times faster than np.array."""
    return np.frombuffer(struct.pack(f"{len(numbers)}d", *numbers)).copy()


def _int64(numbers: list[int]) -> list[int]:
    if min(numbers) >= -1 and max(numbers) < 1 << 63:
        return numbers
    return [number if 0 <= number < 1 << 63 else -1 for number in numbers]
