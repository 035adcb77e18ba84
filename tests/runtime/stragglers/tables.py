"""Step tables with a known truth."""

import numpy as np

from stepwatch.runtime.stragglers.step_table import COLUMNS, OWN, WHOLE

USUAL = np.array([0.005, 0.030, 0.055, 0.008, 0.002])  # 100 ms


def job(ranks, steps, noise=0.03, seed=0):
    """Each rank's own work; call `synchronised` once the faults are planted."""
    random = np.random.default_rng(seed)
    tables = np.zeros((ranks, steps, COLUMNS), np.float32)
    tables[:, :, OWN] = USUAL * random.lognormal(0, noise, (ranks, steps, 1))
    return tables


def synchronised(tables):
    tables[:, :, WHOLE] = tables[:, :, OWN].sum(axis=2).max(axis=0)
    return tables
