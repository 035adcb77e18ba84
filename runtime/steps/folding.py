"""Folds many very short steps into the marks of one, so that reading them costs little."""

from collections.abc import Iterable, Iterator

from .phases import STEP_PHASES
from .timeline import Label, Mark

FOLDED_STEPS = 32
_LONGEST_FOLD_SECONDS = 0.128  # So that no hiccup is averaged away.
_FOLDABLE = {*STEP_PHASES, 1}


def fold(labels: list[Label], times: list[float]) -> Iterator[tuple[Iterable[Mark], bool]]:
    """The marks in pieces, and whether each is folded. Every phase keeps its total time."""
    plain_from, begin = 0, _after_step(labels, 0)
    while (width := _after_step(labels, begin) - begin) > 0:
        pattern, end = labels[begin : begin + width], begin + width * FOLDED_STEPS
        if end > len(labels):
            break
        is_short = times[end - 1] - times[begin - 1] < _LONGEST_FOLD_SECONDS
        if is_short and labels[begin:end] == pattern * FOLDED_STEPS and {*pattern} <= _FOLDABLE:
            if plain_from < begin:
                yield zip(labels[plain_from:begin], times[plain_from:begin], strict=True), False
            yield _as_one(pattern, times[begin - 1 : end]), True
            plain_from = begin = end
        else:
            begin += width
    yield zip(labels[plain_from:], times[plain_from:], strict=True), False


def _after_step(labels: list[Label], start: int) -> int:
    """The place after the next step's end, or `start` if there is none."""
    try:
        return labels.index(1, start) + 1
    except ValueError:
        return start


def _as_one(pattern: list[Label], times: list[float]) -> list[Mark]:
    """`times` begins with the end of the step before."""
    width = len(pattern)
    origin = times[0] - sum(times[:-1:width])
    inner = [(label, origin + sum(times[at::width])) for at, label in enumerate(pattern[:-1], 1)]
    return [*inner, (FOLDED_STEPS, times[-1])]
