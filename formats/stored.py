"""The files of a run folder as types. Unknown fields are passed over, so more can be added."""

from __future__ import annotations

from collections import Counter
from typing import TypeVar

import msgspec

from ..common.errors import InputError
from .version import FORMAT

QUIET_SECONDS = 10.0  # A rank unheard of, or in one phase, for longer than this is worth a look.
_Content = TypeVar("_Content")


class Event(msgspec.Struct, kw_only=True, gc=False):
    """One line of an event log. Which fields are set depends on its kind."""

    kind: str
    time: float
    format: int = FORMAT
    train_step: int | None = None
    message: str = ""
    phase: str | None = None
    seconds: float | None = None
    # start
    stage: str | None = None
    framework: str | None = None
    world_size: int | None = None
    host: str | None = None
    pid: int | None = None
    pid_namespace: int | None = None
    # end
    state: str | None = None
    wall_seconds: float | None = None
    productive_share: float | None = None
    phase_seconds: dict[str, float] | None = None
    sections: list[str] | None = None  # the phases that the user named
    # pace has a count of steps; window has their numbers
    steps: int | list[int] | None = None
    step_seconds: float | None = None
    slowest_seconds: float | None = None
    phases: dict[str, float] | None = None
    waited: dict[str, float] | None = None  # the part of each phase spent waiting for other ranks
    # straggler
    culprit: int | None = None
    cost_share: float | None = None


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


class Ranks(msgspec.Struct, kw_only=True):
    run_id: str
    ranks: list[RankPace]


class _Versioned(msgspec.Struct):
    format: int = FORMAT


_event = msgspec.json.Decoder(Event)


def decode(content: bytes, shape: type[_Content], source: str) -> _Content:
    """One JSON file of ours; `source` names it in errors."""
    try:
        _check_format(msgspec.json.decode(content, type=_Versioned).format, source)
        return msgspec.json.decode(content, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{source}: not a file that stepwatch wrote: {error}") from None


def decode_events(lines: list[bytes], source: str) -> tuple[list[Event], int]:
    """The events, and the number of lines that were damaged, as a kill can leave the last one."""
    events, damaged = [], 0
    for line in filter(None, lines):
        try:
            event = _event.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError):
            _check_format(_format_of(line), source)
            damaged += 1
        else:
            _check_format(event.format, source)
            events.append(event)
    return events, damaged


def _format_of(line: bytes) -> int:
    try:
        return msgspec.json.decode(line, type=_Versioned).format
    except (msgspec.DecodeError, UnicodeDecodeError):
        return FORMAT


def _check_format(found: int, source: str) -> None:
    if found > FORMAT:
        raise NewerFormatError(
            f"{source}: has format {found}, and this version of stepwatch reads format {FORMAT}; "
            "upgrade stepwatch"
        )


class NewerFormatError(InputError):
    """A later version wrote the file. Guessing at its meaning could mislead."""


def notable_ranks(ranks: list[RankPace], most: int) -> list[RankPace]:
    """All of them, or the ones to look at first: silent, behind, or with the most work."""
    if len(ranks) <= most:
        return ranks
    steps = sorted(rank.train_step or 0 for rank in ranks)
    phases = Counter(rank.phase for rank in ranks)

    def concern(rank: RankPace) -> tuple[bool, bool, int, float]:
        is_stuck = (rank.phase_seconds or 0) > QUIET_SECONDS
        is_behind = is_stuck and (rank.train_step or 0) < steps[len(steps) // 2]
        rarity = -phases[rank.phase] if is_stuck else -len(ranks) - 1
        return (rank.heard_seconds or 0) > QUIET_SECONDS, is_behind, rarity, rank.own_seconds or 0

    return sorted(ranks, key=concern, reverse=True)[:most]
