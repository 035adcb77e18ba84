"""A rank's steps as a small table."""

import math
from operator import sub

from ...analysis.diagnosis.slow_ranks import Table
from ..steps import phases
from ..steps.phases import STEP_PHASES
from ..steps.timeline import Step

__all__ = ["Table"]

# A row for each step has these columns, in seconds for one batch.
OWN = slice(0, len(STEP_PHASES))
"""The rank's own work in each phase: its time there, less its known waiting."""
DATA, FORWARD, BACKWARD, OTHER = map(
    STEP_PHASES.index, (phases.DATA, phases.FORWARD, phases.BACKWARD, phases.OTHER)
)
WHOLE = len(STEP_PHASES)
STARVED = WHOLE + 1
"""How long the training thread was ready to run, and the machine gave it no CPU."""
BUSY = STARVED + 1
"""How long its device computed: the GPU, or else the training thread. NaN where unknown."""
COLLECTING = BUSY + 1
"""Garbage collection."""
COLUMNS = COLLECTING + 1


def row_of(
    step: Step, starved_share: float, computing_share: float | None, collecting: float
) -> tuple[float, ...]:
    """For all of the step's batches together."""
    seconds, idle = step.seconds, step.idle
    busy = math.nan if computing_share is None else seconds * computing_share
    if idle is not None:
        busy = seconds - sum(step.waited) - idle
    return *map(sub, step.phases, step.waited), seconds, seconds * starved_share, busy, collecting
