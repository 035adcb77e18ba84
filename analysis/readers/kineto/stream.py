"""Cut a trace's text into blocks of whole events, and gather the keys around them.

A block is cut where an event seems to end. If it then decodes, the cut was right; if not, its
events are taken one by one and repaired.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec

from ....common.errors import InputError
from ..source import BROKEN_COMPRESSION, CUT_OFF, read_text
from .repair import (
    DECODE_ERRORS,
    MAX_DEPTH,
    BeyondRepairError,
    IncompleteError,
    Repair,
    TooDeepError,
)

MAX_PIECE_BYTES = 16 << 20  # One event, or the keys before or after the events.
SMALL_TRACE_BYTES = 4 << 20  # In a trace up to this size every event is decoded and checked.

LOST_EVENTS = "skipped events that are damaged beyond repair"
LOST_KEYS = "skipped metadata that is damaged beyond repair"

_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BOUNDARY = re.compile(rb'\}(?=\s*,\s*\{\s*"(?:ph|name|cat|args|bp|dur|id|pid|tid|ts|s)"\s*:)')
_MORE_EVENTS = re.compile(rb'\}\s*,\s*\{\s*"ph"\s*:\s*"\w"\s*,|"traceEvents"')
_SEPARATOR = re.compile(rb"[\s,]*")
_BARE_EVENTS = re.compile(rb'\[\s*\{.{0,65536}?"ph"\s*:', re.DOTALL)
# A repair that has not ended after so many events is taken to have gone astray.
_REPAIR_REACH = 64

T = TypeVar("T")
Skim = Callable[[bytes, int, int], bytes]


def starts_with_events(text: bytes) -> bool:
    """Whether the text opens the oldest form of trace, a bare array of events."""
    return _BARE_EVENTS.match(text.lstrip()) is not None


class TraceStream:
    """One pass over a trace. `keys` and `notes` are complete once `blocks` has ended."""

    def __init__(self, path: str) -> None:
        self.keys: dict[str, Any] = {}
        self.notes: Counter[str] = Counter()
        self._path = path
        self._chunks = read_text(path, self.notes)
        self._text = b""
        self._exhausted = False
        self._in_events = True
        try:
            self._read(SMALL_TRACE_BYTES)
            self._bare = self._read_head()
        except InputError:
            self.close()
            raise

    def close(self) -> None:
        self._chunks.close()

    def blocks(
        self, decode: Callable[[bytes], list[T]], skim: Skim | None = None
    ) -> Iterator[tuple[list[T], bytes]]:
        """Yield arrays of events, decoded and as text. In a large trace `skim` drops some first."""
        if self._exhausted:
            skim = None
        while self._in_events:
            start = _skip_separator(self._text, 0)
            if (end := _last_boundary(self._text)) > start:
                text = self._text
                try:
                    array = skim(text, start, end) if skim else b"[%b]" % text[start:end]
                    events = decode(_checked(array))
                    self._text = text[end:]
                except DECODE_ERRORS:
                    array = self._one_by_one(decode, end)
                    events = decode(array)
                yield events, array
            if self._exhausted and self._in_events:
                array = self._one_by_one(decode, len(self._text))
                yield decode(array), array
                break
            if self._in_events:
                self._read_more("an event")
        self._read_tail()

    def _read(self, at_least: int) -> None:
        parts = [self._text]
        while at_least > 0 and not self._exhausted:
            chunk = next(self._chunks, None)
            self._exhausted = chunk is None
            parts.append(chunk or b"")
            at_least -= len(parts[-1])
        self._text = b"".join(parts)

    def _read_more(self, what: str) -> None:
        if len(self._text) > MAX_PIECE_BYTES:
            limit = f"{MAX_PIECE_BYTES >> 20} MiB"
            raise InputError(f"{self._path}: {what} is larger than the limit of {limit}")
        self._read(max(1, len(self._text)))  # Doubling keeps repeated searches linear.

    def _read_head(self) -> bool:
        """Read up to the first event. Return whether the trace is a bare array."""
        first = _skip_separator(self._text, 0)  # Stripping would copy megabytes.
        if bare := _BARE_EVENTS.match(self._text, first):
            self._text = self._text[bare.start() + 1 :]
            return True
        if first == len(self._text) and self._exhausted:
            raise InputError(f"{self._path}: the file is {'cut off' if self.notes else 'empty'}")
        if not self._text.startswith(b"{", first):
            raise self._no_trace()
        while not (found := _EVENTS_KEY.search(self._text)):
            if self._exhausted:
                raise self._no_trace()
            self._read_more('not a profiler trace, or what precedes "traceEvents"')
        if not self._add_keys(self._text[first : found.start()] + b'"traceEvents":null}'):
            self.notes[LOST_KEYS] = 1
        self._text = self._text[found.end() :]
        return False

    def _no_trace(self) -> InputError:
        try:
            msgspec.json.decode(self._text, type=msgspec.Raw)
        except RecursionError:
            return self._too_deep()
        except DECODE_ERRORS as error:
            if not self._text.lstrip().startswith((b"{", b"[")):
                return InputError(f"{self._path}: not a profiler trace: it is not JSON")
            if self._exhausted:
                cause = "cut off" if "truncated" in str(error) else "not valid JSON"
                return InputError(f"{self._path}: {cause}, and no trace events were found in it")
        return InputError(f'{self._path}: not a profiler trace: it has no "traceEvents" list')

    def _too_deep(self) -> InputError:
        return InputError(f"{self._path}: nested deeper than the limit of {MAX_DEPTH} levels")

    def _read_tail(self) -> None:
        whole = not self._in_events
        if whole:
            while not self._exhausted:
                self._read_more("what follows the events")
            if not self._bare:
                whole = self._add_keys(b'{"traceEvents":null' + self._text)
            elif self._text.strip():
                self.notes[LOST_EVENTS] += 1
        if not whole and BROKEN_COMPRESSION not in self.notes:
            self.notes[CUT_OFF] = 1

    def _add_keys(self, text: bytes) -> bool:
        """Keep as many members of a JSON object as can be read. Return False if it is cut off."""
        try:
            self.keys.update(msgspec.json.decode(text))
            return True
        except DECODE_ERRORS:
            repair = Repair(text)
        try:
            for member in repair.members():
                try:
                    self.keys.update(msgspec.json.decode(b"{%b}" % member))
                except DECODE_ERRORS:  # The member holds a number that is out of range.
                    self.notes[LOST_KEYS] = 1
            if text[repair.position :].strip():
                self.notes["ignored text after the end of the trace"] = 1
        except TooDeepError:
            raise self._too_deep() from None
        except BeyondRepairError:
            self.notes[LOST_KEYS] = 1
        except IncompleteError:
            return False
        finally:
            self.notes.update(repair.repairs)
        return True

    def _one_by_one(self, decode: Callable[[bytes], object], end: int) -> bytes:
        """Take the events before `end` from the text, but leave one that is incomplete."""
        text = self._text
        ends = [match.end() for match in _BOUNDARY.finditer(text) if match.end() < end] + [end]
        events = []
        position = index = 0
        while (position := _skip_separator(text, position)) < end:
            if text[position] == ord("]") and not _events_go_on(text, position):
                self._in_events = False
                position += 1
                break
            while ends[index] <= position:
                index += 1
            try:
                decode(_checked(b"[%b]" % text[position : ends[index]]))
                events.append(text[position : ends[index]])
                position = ends[index]
                continue
            except DECODE_ERRORS:
                reach = ends[min(index + _REPAIR_REACH, len(ends) - 1)]
                repair = Repair(text, position, reach)
            try:
                mended = repair.value()
                following = _skip_separator(text, repair.position)
                if not mended.startswith(b"{") or text[following : following + 1] not in b"{]":
                    raise BeyondRepairError
            except TooDeepError:
                raise self._too_deep() from None
            except (IncompleteError, BeyondRepairError) as error:
                more_may_come = not self._exhausted or index == len(ends) - 1
                if isinstance(error, IncompleteError) and reach == end and more_may_come:
                    break
                self.notes[LOST_EVENTS] += 1
                position = ends[index]
                continue
            position = repair.position
            try:
                decode(b"[%b]" % mended)
                events.append(mended)
                self.notes.update(repair.repairs)
            except DECODE_ERRORS:  # The mended text is JSON, but not an event.
                self.notes[LOST_EVENTS] += 1
        self._text = text[min(position, end) :]
        return b"[%b]" % b",".join(events)


def _checked(text: bytes) -> bytes:
    """msgspec does not look at the encoding of what it skips."""
    if not text.isascii():
        text.decode()
    return text


def _events_go_on(text: bytes, position: int) -> bool:
    """Whether a closing bracket is only damage. A second trace in the file does not count."""
    found = _MORE_EVENTS.search(text, position)
    return found is not None and found[0].startswith(b"}")


def _skip_separator(text: bytes, position: int) -> int:
    match = _SEPARATOR.match(text, position)
    return match.end() if match else position


def _last_boundary(text: bytes) -> int:
    """Where the last event that is followed by another seems to end, or 0."""
    for reach in (1 << 11, 1 << 16, len(text)):
        if ends := [match.end() for match in _BOUNDARY.finditer(text, max(0, len(text) - reach))]:
            return ends[-1]
    return 0
