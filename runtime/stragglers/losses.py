"""What each cause has cost over the whole run."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ...formats.events import Loss

_LEAST_SHARE = 0.02
_LEAST_SECONDS = 0.1
_MOST_SHOWN = 6


class LossName(NamedTuple):
    kind: str
    cause: str
    ranks: tuple[int, ...] = ()


DATA_WAITS = LossName("data", "waiting for data")
COMMUNICATION = LossName("communication", "communication")
PIPELINE = LossName("communication", "pipeline bubbles and communication")
TURNS = LossName("imbalance", "ranks taking turns")
SLOWDOWN = LossName("slowdown", "a slowdown of the whole job")
STALLS = LossName("stall", "stalls")


def largest(
    lost: Mapping[LossName, float], seconds: float, said: Collection[LossName]
) -> list[Loss]:
    """Of `seconds` of training. What the log has `said` is listed however little it came to."""
    ordered = sorted(lost.items(), key=lambda item: -item[1])
    return [
        Loss(name.kind, name.cause, round(each, 3), round(min(each / seconds, 1), 4), name.ranks)
        for name, each in ordered
        if seconds > 0 and (each >= max(_LEAST_SHARE * seconds, _LEAST_SECONDS) or name in said)
    ][:_MOST_SHOWN]
