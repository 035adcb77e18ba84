"""The files of a run folder as types. Unknown fields are passed over, so more can be added."""

from typing import TypeVar

import msgspec

from ..common.errors import InputError
from .events import EVENT_TYPES, Event
from .version import FORMAT

_Content = TypeVar("_Content")


class Stamp(msgspec.Struct, kw_only=True):
    """Which run wrote a file that is rewritten as the run goes, and when."""

    run_id: str
    time: float
    interval_seconds: float = 0.0


class RankPace(msgspec.Struct, kw_only=True):
    """One rank as rank 0 last heard it."""

    rank: int
    host: str | None = None
    phase: str | None = None
    train_step: int | None = None
    phase_seconds: float | None = None  # how long it has been in that phase
    step_seconds: float | None = None
    own_seconds: float | None = None  # a step without its waiting
    heard_seconds: float | None = None  # since it was last heard
    host_bytes: int | None = None
    device_bytes: int | None = None


class Ranks(msgspec.Struct, kw_only=True):
    """ranks.json."""

    format: int = FORMAT
    run_id: str
    time: float
    ranks: list[RankPace]


class _Versioned(msgspec.Struct):
    format: int = FORMAT


class NewerFormatError(InputError):
    """A later version wrote the file. Guessing at its meaning could mislead."""


def decode(content: bytes | str, shape: type[_Content], source: str) -> _Content:
    """One JSON file of ours, or one line of a log; `source` names it in errors."""
    try:
        if (found := msgspec.json.decode(content, type=_Versioned).format) > FORMAT:
            raise NewerFormatError(
                f"{source}: has format {found}, and this version of stepwatch reads format "
                f"{FORMAT}; upgrade stepwatch"
            )
        return msgspec.json.decode(content, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{source}: not a file that stepwatch wrote: {error}") from None


def decode_events(lines: list[bytes], source: str) -> tuple[list[Event], int]:
    """The events, and the number of lines that were damaged, as a kill can leave the last one."""
    events, damaged = [], 0
    for line in filter(None, lines):
        try:
            kind = decode(line, Event, source).kind
            events.append(decode(line, EVENT_TYPES.get(kind, Event), source))
        except NewerFormatError:
            raise
        except InputError:
            damaged += 1
    return events, damaged
