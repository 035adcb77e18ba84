"""Which of some equals has lately worked longer than the rest, and for how many steps.

Every stretch that ends now is tried, so a large lag needs few steps and a small one many. A step
counts by how rare such a lag is among all the others, so a noisy job needs more of them.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .thresholds import StragglerRules

Table = NDArray[np.floating[Any]]
Rows = NDArray[np.intp]

_TINY_SECONDS = 1e-6
_MOST_NOISE_SAMPLES = 20_000
_MOST_SUSPECTS = 1024
_ALL = slice(None)
_ROWS_AT_ONCE = 1024  # So that a job of many ranks needs no more copies of its table.


class Excess(NamedTuple):
    row: int
    steps: int
    """It has been slower for this many of the last steps."""
    sureness: float
    """The evidence, over what is needed to name it. Under 1 it is only a suspect."""


def lower_median(values: Table) -> Table:
    """Of the rows. np.median is slower, and imports a large module when it is first called."""
    middle = (len(values) - 1) // 2
    return np.asarray(np.partition(values, middle, axis=0)[middle].copy())


def of_the_others(values: Table, rows: Rows | slice = _ALL) -> Table:
    """For each of these rows, the lower median of all other rows."""
    middle = (len(values) - 2) // 2
    low, high = np.partition(values, (middle, middle + 1), axis=0)[middle : middle + 2].copy()
    return np.asarray(np.where(values[rows] > low, low, high))


def find_slow(work: Table, equals: list[Rows], rules: StragglerRules) -> list[Excess]:
    """`work` is seconds by rank and step. Each of `equals` lists rows that should be alike."""
    equals = [rows for rows in equals if len(rows) > 1]
    if not equals or work.shape[1] < rules.least_steps_lost:
        return []
    compared, starts = np.concatenate(equals), np.cumsum([len(rows) for rows in equals[:-1]])

    def of_its_equals(values: Table) -> Table:
        parts = [of_the_others(part) for part in np.split(values, starts.tolist())]
        return np.concatenate(parts) if parts[1:] else parts[0]

    work = work[compared, ::-1]  # From here on the newest step is first.
    np.maximum(work, _TINY_SECONDS, out=work)
    usual = of_its_equals(work)
    steps = np.arange(1, work.shape[1] + 1, dtype=np.float32)
    is_large, most_lag = np.empty(work.shape, bool), np.empty(len(work))
    for start in range(0, len(work), _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        lag = (np.minimum(work[some] / usual[some], 2) - 1).cumsum(axis=1)
        is_large[some] = lag >= np.maximum(rules.least_share * steps, rules.least_steps_lost)
        most_lag[some] = lag.max(axis=1)
    rows = np.flatnonzero(is_large.any(axis=1))
    if not len(rows):
        return []
    rows = rows[np.argsort(-most_lag[rows])[:_MOST_SUSPECTS]]
    lost = (work[rows] - usual[rows]).cumsum(axis=1)
    is_large = is_large[rows] & (
        lost >= np.maximum(rules.least_seconds * steps, rules.least_seconds_lost)
    )
    evidence, lengths = _weigh(work, usual, rows, is_large, rules)
    sureness = evidence / math.log(len(work) / rules.chance)
    found = []
    for length in sorted(set(lengths[sureness > 0].tolist())):
        # Step by step, the lower median of noisy ranks is below each rank's mean.
        means = work[:, :length].mean(axis=1)
        is_slower = means >= of_its_equals(means) * (1 + rules.least_share)
        for at in np.flatnonzero((lengths == length) & (sureness > 0) & is_slower[rows]):
            found.append(Excess(int(compared[rows[at]]), length, float(sureness[at])))
    return found


def _weigh(
    work: Table,
    usual: Table,
    rows: Rows,
    is_large: NDArray[np.bool_],
    rules: StragglerRules,
) -> tuple[Table, Rows]:
    """For each suspect, minus the log of the chance that it is noise, and its stretch's length."""
    sampled = np.arange(0, len(work), work.size // _MOST_NOISE_SAMPLES + 1)
    sample, ratios = np.log(work[sampled] / usual[sampled]), np.log(work[rows] / usual[rows])
    # A lasting lag does not show in the changes from step to step, so those measure the noise.
    changes = np.sort(np.abs(np.diff(sample, axis=1)), axis=None)
    independent = max(len(sampled) - 1, 1) * (work.shape[1] - 1)
    noise = max(1.15 * changes[len(changes) // 3] * (1 + 3 / independent), rules.least_noise)
    rarity = np.where(
        ratios > 0, math.log(2) + ratios / noise, -np.log1p(-np.exp(-abs(ratios) / noise) / 2)
    )
    rarity = np.minimum(rarity, -math.log(rules.least_chance_of_a_step))
    evidence, lengths = _best_stretch(rarity, rarity, is_large)

    # That took noise to have short tails. Where other steps show longer ones, they decide.
    suspected = np.zeros(len(work), np.intp)
    worst = np.argsort(-evidence)[: len(work) // 2]
    suspected[rows[worst]] = np.where(evidence[worst] > 0, lengths[worst], 0)
    is_ordinary = np.arange(work.shape[1]) >= suspected[sampled, None]
    ratios, shown = np.minimum(ratios, math.log(2)), rarity
    # The noise may have grown only lately, so the suspect's own stretch is also taken alone.
    for steps, least_seen in (work.shape[1], 1), (lengths[worst[0]], 2):
        ordinary = np.sort(sample[:, :steps][is_ordinary[:, :steps]])
        as_large = len(ordinary) - ordinary.searchsorted(ratios)
        seen = np.log((len(ordinary) + 1) / (as_large + 1))
        rarity = np.where(as_large >= least_seen, np.minimum(rarity, seen), rarity)
        shown = np.minimum(rarity, seen if least_seen == 1 else shown)
    return _best_stretch(rarity, shown, is_large)


def _best_stretch(rarity: Table, shown: Table, is_large: NDArray[np.bool_]) -> tuple[Table, Rows]:
    """`rarity` is minus the log of each step's chance, so in noise its mean is 1.

    `shown` is no more than the number of other steps can show. A lag that comes and goes may be
    noise that those have not yet had, so only a lag in every step gets the benefit of the doubt.
    """
    steps = np.arange(1, rarity.shape[1] + 1)
    mean = np.maximum(shown.cumsum(axis=1) / steps, 1)
    on_average = steps * (mean - 1 - np.log(mean)) * is_large  # Chernoff's bound on the sum.
    in_every_step = steps * np.minimum.accumulate(rarity, axis=1) * is_large
    evidence = np.maximum(on_average.max(axis=1), in_every_step.max(axis=1))
    return evidence, np.where(is_large, on_average, -1).argmax(axis=1) + 1
