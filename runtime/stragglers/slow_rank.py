"""In which phase a straggler loses its time, and why: more work, a slower device or an idle one."""

from typing import Literal, NamedTuple

import numpy as np

from ...analysis.diagnosis.thresholds import StragglerRules
from ..steps.phases import STEP_PHASES
from .step_table import BACKWARD, BUSY, COLLECTING, DATA, FORWARD, OTHER, OWN, STARVED, Table

Reason = Literal["starved", "more work", "idle", "slower device", "one phase", "unknown"]


class SlowRank(NamedTuple):
    rank: int
    phase: str
    seconds: float
    others_seconds: float
    reason: Reason
    amounts: tuple[float, float]
    """What its batches hold, and the others'. NaN if unknown."""
    may_be_crowded: bool
    """Its lag is no more than a busy scheduler deals out by chance."""


def explain(
    rank: int,
    own: Table,
    others: Table,
    amounts: tuple[float, float],
    sees_waiting: bool,
    rules: StragglerRules,
) -> SlowRank | None:
    """`own` and `others` are typical rows of its last steps. None if those show no lag."""
    extra = own - others
    usual, lag = float(others[OWN].sum()), float(extra[OWN].sum() - max(extra[COLLECTING], 0))
    phase, least = int(extra[OWN].argmax()), rules.least_share / 2 * usual
    if not lag >= least:
        # Where waiting is not seen, the others wait for its data inside their model.
        waits_in_model = -extra[[FORWARD, BACKWARD]].sum() >= extra[DATA] / 2 >= least / 2
        if sees_waiting or not waits_in_model:
            return None
        phase, lag = DATA, float(extra[DATA])
    has_parts = bool(own[FORWARD] > 0 and own[BACKWARD] > 0)
    grown = np.array([extra[at] / max(others[at], 1e-9) for at in (FORWARD, BACKWARD)])
    reason: Reason
    if extra[STARVED] >= lag / 2:
        reason = "starved"
    elif amounts[0] >= amounts[1] * (1 + lag / usual / 3):
        reason = "more work"
    elif phase == DATA or extra[BUSY] < lag / 2:
        reason = "idle"
    elif not has_parts:
        reason = "unknown"
    elif grown.min() >= lag / usual / 3:
        reason = "slower device"
    else:
        reason = "idle" if phase == OTHER and np.isnan(extra[BUSY]) else "one phase"
    queued = float(own[STARVED])
    is_crowded = reason == "starved" or lag <= queued + min(queued, rules.time_slices_seconds)
    seconds = float(own[phase]), float(others[phase])
    return SlowRank(rank, STEP_PHASES[phase], *seconds, reason, amounts, is_crowded)
