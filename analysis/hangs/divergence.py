"""Of ranks that wait for each other: which left its usual order of calls, and where."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from ...common.grouping import group_by
from ...formats.stall_report import Cause
from .calls import MESSAGES, UNNAMED, CommCall
from .snapshot import Snapshot

_MOST_SIDES = 16
_CONTEXTS = (1, 4, 16, 64, 256)  # How many calls before a call may say what usually follows.
_CLEAR_MAJORITY = 0.75
_ENDS_OF_A_LOOP = ("epoch", "ending", "validation", "data", "loader")


class Divergence(NamedTuple):
    cause: Cause
    offences: dict[int, str]


@dataclass(eq=False)
class _Side:
    """Ranks that stand in the same call. The first speaks for all."""

    ranks: list[int]
    pauses: Sequence[tuple[int, str]]
    calls: list[CommCall]
    turn: int  # The first of its calls that the other sides do not share.

    @property
    def call(self) -> CommCall:
        return self.calls[self.turn]

    @property
    def place(self) -> tuple[int | None, str]:
        return self.call.step, self.call.pause

    @property
    def has_a_routine(self) -> bool:
        """Whether its call is part of a step, and several steps went before."""
        first = min((step for step, _ in self.pauses), default=0)
        return not self.call.pause and (self.call.step or 0) > first + 2


def find_divergence(
    stuck_in: Mapping[int, CommCall], snapshots: Mapping[int, Snapshot]
) -> Divergence | None:
    """None where the evidence does not decide."""
    alike = group_by(stuck_in, lambda rank: _likeness(stuck_in[rank]))
    if not 1 < len(alike) <= _MOST_SIDES:
        return None
    sides = [_side(ranks, stuck_in[ranks[0]], snapshots[ranks[0]]) for ranks in alike.values()]
    for side in sides:
        side.turn = min(_parting(side, other) for other in sides if other is not side)

    def outnumber(some: list[_Side]) -> bool:
        return sum(len(side.ranks) for side in some) >= _CLEAR_MAJORITY * len(stuck_in)

    def others(some: list[_Side]) -> list[_Side]:
        return [side for side in sides if side not in some]

    passed = [side for side in sides if all(_has_passed(o, side) for o in others([side]))]
    alone = [side for side in passed if not any(side.place in o.pauses for o in others([side]))]
    if alone and alone[0].call.pause.startswith(_ENDS_OF_A_LOOP):
        call = alone[0].call
        offence = f"left the loop: it began {call.pause} after step {call.step}, and the others not"
        return Divergence("left", dict.fromkeys(alone[0].ranks, offence))
    odd = alone or _unusual(sides) or _minority(sides) or passed
    if not odd:
        return None
    odd = others(odd) if outnumber(odd) else odd
    usual = max(others(odd), key=lambda side: len(side.ranks))
    return Divergence("mismatch", {r: _offence(side, usual) for side in odd for r in side.ranks})


def _likeness(call: CommCall) -> Hashable:
    return call.operation, call.group, call.payload, call.step, call.pause, call.line


def _side(ranks: list[int], stuck_in: CommCall, snapshot: Snapshot) -> _Side:
    calls = list(snapshot.history())
    same = [at for at, call in enumerate(calls) if _identity(call) == _identity(stuck_in)]
    calls = calls[: same[-1] + 1] if same else [*calls, stuck_in]
    return _Side(ranks, snapshot.pauses, calls, len(calls) - 1)


def _identity(call: CommCall) -> Hashable:
    return call.operation, call.channel, call.number, call.peer


def _parting(side: _Side, other: _Side) -> int:
    """Calls that merely look alike can meet for many steps, so the ranks may have parted long ago.

    Going back in each group, it is the earliest call since they last agreed.
    """
    theirs, earliest = _labels(other.calls), len(side.calls) - 1
    for own in group_by(_labels(side.calls).items(), lambda item: item[0][0]).values():
        differing = earliest
        for key, (at, label) in reversed(own):
            if key in theirs and theirs[key][1] == label:
                earliest = min(earliest, differing)
                break
            differing = at if key in theirs else differing
    return earliest


def _labels(calls: list[CommCall]) -> dict[tuple[str, int], tuple[int, Hashable]]:
    """For each collective: its index, and what is equal on ranks that keep in step."""
    labels: dict[tuple[str, int], tuple[int, Hashable]] = {}
    counts = Counter[Hashable]()
    for at, call in enumerate(calls):
        if call.number is not None:
            place = call.channel, call.step, call.pause
            counts[place] += 1
            where = call.line if call.step is None else (place, counts[place])
            labels[call.channel, call.number] = at, (call.operation, call.payload, where)
    return labels


def _has_passed(other: _Side, side: _Side) -> bool:
    """Whether `side` makes its call in a pause that `other` has left behind, or never entered."""
    step, pause = side.place
    if not pause or step is None or other.call.step is None or other.place == side.place:
        return False
    return other.call.step > step or side.place in other.pauses


def _unusual(sides: list[_Side]) -> list[_Side]:
    """Those that have never before done what they did, if the others have."""

    def kind(call: CommCall, before: CommCall) -> Hashable:
        steps = min((call.step or 0) - (before.step or 0), 2)
        return call.operation, call.group, call.peer, call.line, call.pause, call.passed, steps

    # Gloo records no send or recv, so a rank in one can show neither a habit nor a break with it.
    is_unrecorded = [s.call.number is None and s.call.backend in ("", "gloo") for s in sides]
    if any(is_unrecorded):
        sides = [s for s, skip in zip(sides, is_unrecorded, strict=True) if not skip]
        if len(sides) != 1 or not sides[0].has_a_routine:
            return []
        text = _as_text(sides[0].calls[: sides[0].turn + 1], lambda call, _: kind(call, call))
        return sides if text[-1] not in text[:-1] else []
    # Sizes come second, since in many jobs they change from step to step.
    for token in (kind, lambda call, before: (kind(call, before), call.payload)):
        texts = [_as_text(side.calls[: side.turn + 1], token) for side in sides]
        # In a short history a long context has no precedent, however regular the rank is.
        longest = max(min(map(len, texts)) // 2, _CONTEXTS[0])
        for context in (each for each in _CONTEXTS if each <= longest):
            new = [s for s, t in zip(sides, texts, strict=True) if t[-context - 1 :] not in t[:-1]]
            if len(new) == len(sides):
                break
            if new:
                # A rank that merely came to its first validation must not share the blame.
                return new if len({(s.call.operation, s.call.pause) for s in new}) == 1 else []
    return []


def _as_text(calls: list[CommCall], token: Callable[[CommCall, CommCall], Hashable]) -> str:
    """A character for each kind of call, so that a search for a substring finds a precedent."""
    codes: dict[Hashable, int] = {}
    tokens = map(token, calls, [calls[0], *calls])
    return "".join(chr(codes.setdefault(each, len(codes))) for each in tokens)


def _minority(sides: list[_Side]) -> list[_Side]:
    """The stages of a pipeline differ anyway, so there numbers prove nothing."""
    largest = max(sides, key=lambda side: len(side.ranks))
    rest = [side for side in sides if side is not largest]
    is_clear = len(largest.ranks) > sum(len(side.ranks) for side in rest)
    # Among several groups, a second small side can be ranks that only wait for the first.
    is_clear &= len(rest) == 1 or len({side.call.group for side in sides}) == 1
    return rest if is_clear and not any(s.call.operation in MESSAGES for s in sides) else []


def _offence(side: _Side, usual: _Side) -> str:
    call, expected = side.call, usual.call
    if _has_passed(usual, side):
        if side.place in usual.pauses:
            return f"is alone in making {_described(call)}"
        return f"entered {call.pause} alone, and made {_described(call)}"
    if _has_passed(side, usual) or (call.step or 0) > (expected.step or 0):
        return f"skipped {_described(expected)}"
    before = [_form(each) for each in side.calls[: side.turn]]
    if (_form(expected), _form(call)) in pairwise(before):
        return f"skipped {_described(expected)}"
    if _form(call)[:3] == _form(expected)[:3] and not call.fits(expected):
        return f"has {_payload(call)} where others have {_payload(expected)}, in {_described(call)}"
    if (before or side.has_a_routine) and _form(call)[:3] not in {form[:3] for form in before}:
        return f"added {_described(call)}"
    return f"made {_described(call)}, in place of {_described(expected)}"


def _form(call: CommCall) -> tuple[Hashable, ...]:
    return call.operation, call.group, call.line, call.payload


def _described(call: CommCall) -> str:
    text = "a collective" if call.operation == UNNAMED else call.operation
    if call.step is None and call.line is None:
        return str(call.as_collective())
    if call.step is not None:
        text += (
            f" in {call.pause} after step {call.step}" if call.pause else f" in step {call.step}"
        )
    return text + (f" at {call.line}" if call.line else "")


def _payload(call: CommCall) -> str:
    return " ".join([*call.dtypes, *(str(list(size)) for size in call.sizes)])
