"""A rank's recent steps as a small table, which is all that ranks tell each other of their pace."""

from operator import sub
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..steps.phases import STEP_PHASES
from ..steps.timeline import Step

Table = NDArray[np.floating[Any]]
"""A row per step, with the columns below, in seconds per batch."""

OWN = slice(0, len(STEP_PHASES))
"""The rank's own work in each phase: its time there, less its known waiting."""
WHOLE = len(STEP_PHASES)
STARVED = WHOLE + 1
"""How long the training thread was ready to run, and the machine gave it no CPU."""
COLUMNS = STARVED + 1


def table_of(steps: list[Step], starved_share: float) -> Table:
    rows = [
        (*map(sub, step.phases, step.waited), step.seconds, step.seconds * starved_share)
        for step in steps
    ]
    table = np.array(rows, np.float32)
    table /= np.array([[step.batches] for step in steps], np.float32)
    return table
