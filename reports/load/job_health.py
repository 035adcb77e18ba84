"""How a job and its ranks are. Its heartbeat is progress.json, rewritten even in a stall."""

from collections import Counter
from typing import Literal

from ...common.processes import is_alive
from ...formats.events import StartEvent
from ...formats.progress import Progress
from ...formats.stored import RankPace, Stamp

Condition = Literal[
    "running", "stalled", "finished", "failed", "interrupted", "frozen", "silent", "dead"
]

QUIET_SECONDS = 10.0  # A rank unheard of, or in one phase, for longer than this is worth a look.
SILENT_SECONDS = 20.0
DEAD_SECONDS = 120.0


def condition(progress: Progress, stamp: Stamp, alive: bool | None, quiet: float) -> Condition:
    """`quiet` is the seconds since the last heartbeat.

    Ask `alive` before reading `progress`, or a job that ends well in between will seem killed.
    """
    if progress.ended:
        return progress.state
    if alive is False:
        return "dead"
    if quiet < max(SILENT_SECONDS, 3 * stamp.interval_seconds):
        return progress.state
    if alive:
        return "frozen"
    return "silent" if quiet < max(DEAD_SECONDS, 6 * stamp.interval_seconds) else "dead"


def process_is_alive(start: StartEvent | None) -> bool | None:
    """None where it cannot be known from here."""
    return None if start is None else is_alive(start.host, start.pid_namespace, start.pid)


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
