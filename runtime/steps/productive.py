"""The share of a run that went into the model's own work, or why that cannot be said."""

from typing import NamedTuple

from .phase_totals import PhaseTotals
from .recorder import Recorder


class Productive(NamedTuple):
    share: float | None = None
    why_unknown: str | None = None
    """A line for the log. A run that did no work needs none."""


def productive_share(
    totals: PhaseTotals, recorder: Recorder, trains: bool, world_size: int, wall_seconds: float
) -> Productive:
    seconds = totals.productive_seconds(trains)
    if not wall_seconds or (trains and not totals.recent):
        return Productive()
    if seconds is None:
        why = "no forward pass was seen, so the model's work cannot be told from the rest of a step"
    elif world_size > 1 and not trains:
        why = "waiting for other ranks is timed only in training steps"
    elif world_size > 1 and not recorder.sees_waiting:
        why = recorder.why_waiting_is_unseen or "no step waited in a call of torch.distributed"
    else:
        return Productive(min(seconds / wall_seconds, 1.0))
    return Productive(None, f"no productive share: {why}")
