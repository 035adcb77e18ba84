"""Seeded step tables with a known truth, and their replay through the real log and diagnosis.

The kinds of noise follow three production jobs: in two, equal ranks differ by 0.4% in a way that
lasts some steps; in one, sequence lengths make them differ by 10 to 14%, with a long upper tail.
"""

from dataclasses import dataclass, field

import numpy as np

from stepwatch.analysis.diagnosis.thresholds import THRESHOLDS
from stepwatch.runtime.stragglers import losses
from stepwatch.runtime.stragglers.diagnosis import PaceDiagnosis
from stepwatch.runtime.stragglers.job_table import steps_in_a_digest
from stepwatch.runtime.stragglers.layout import PipelineRole
from stepwatch.runtime.stragglers.step_log import RankFacts, StepLog
from stepwatch.runtime.stragglers.step_table import (
    BACKWARD,
    BUSY,
    COLLECTING,
    COLUMNS,
    DATA,
    FORWARD,
    OTHER,
    OWN,
    STARVED,
    WHOLE,
)

USUAL = np.array([0.005, 0.030, 0.055, 0.008, 0.002])  # 100 ms
COMPUTE = slice(FORWARD, BACKWARD + 1)


@dataclass
class Replay:
    """`tables` is by rank, step and column."""

    tables: np.ndarray
    stages: int = 1
    sees_waiting: bool = True
    spans: dict = field(default_factory=dict)  # By step, and the same on all ranks.
    amounts: dict = field(default_factory=dict)
    roles: list | None = None
    ranks_a_host: int = 8

    def synchronised(self):
        """Make each step as long as its slowest rank's. A pipeline also fills and drains."""
        own = self.tables[:, :, OWN].sum(axis=2)
        self.tables[:, :, WHOLE] = own.max(axis=0) + (self.stages > 1) * 0.15 * own.mean(axis=0)
        if not self.sees_waiting:
            self.tables[:, :, FORWARD] += self.tables[:, :, WHOLE] - own
        return self

    def findings(self, every=2, thresholds=THRESHOLDS):
        """(step, finding), with digests every few steps."""
        return list(self.replayed(every, thresholds))

    def replayed(self, every, thresholds=THRESHOLDS):
        ranks, steps, _ = self.tables.shape
        self.diagnosis = diagnosis = PaceDiagnosis(ranks, thresholds)
        logs = [StepLog(thresholds.pauses) for _ in range(ranks)]
        facts = [self._facts(rank) for rank in range(ranks)]
        most = steps_in_a_digest(ranks)
        for after in range(0, steps, every):
            until = min(after + every, steps)
            spans = {at - after: self.spans[at] for at in range(after, until) if at in self.spans}
            ones, never = np.ones(until - after, int), np.zeros(until - after, bool)
            for log, table in zip(logs, self.tables, strict=True):
                log.extend(table[after:until], ones, spans, never, never, self.sees_waiting)
            digests = [(at, facts[at], logs[at].digest(after, until, most)) for at in range(ranks)]
            interval = logs[0].interval(after, until, most)
            found = diagnosis.add_own(self.tables[0, after:until])
            yield from ((until, each) for each in found + diagnosis.add(interval, digests))

    def losses(self):
        return losses.largest(self.diagnosis.lost(), self.diagnosis.seconds, self.diagnosis.said())

    def _facts(self, rank):
        role = (
            self.roles[rank]
            if self.roles
            else PipelineRole(stage=rank * self.stages // len(self.tables))
        )
        amount = (self.amounts.get(rank, 4096), "tokens") if self.amounts else None
        return RankFacts(f"node{rank // self.ranks_a_host}", role, self.sees_waiting, amount)


def job(ranks, steps, noise=0.03, seed=0, **options):
    """Plant the faults in its tables, and then call `synchronised`."""
    random = np.random.default_rng(seed)
    tables = np.zeros((ranks, steps, COLUMNS))
    tables[:, :, OWN] = USUAL * random.lognormal(0, noise, (ranks, steps, 1))
    tables[:, :, BUSY] = np.nan
    return Replay(tables, **options)


def uneven_sequences(made, random, spread=0.14):
    """A replica's batch passes through all of its stages."""
    ranks, steps, _ = made.tables.shape
    factors = 1 + spread * (random.gamma(3, 1, (ranks // made.stages, steps)) - 3) / 3**0.5
    made.tables[:, :, COMPUTE] *= np.tile(factors, (made.stages, 1))[:, :, None]


def _lasting_noise(made, random):
    ranks, steps, _ = made.tables.shape
    noise = random.normal(0, 0.004, (ranks, steps + 3))
    noise = (noise[:, 3:] + noise[:, 2:-1] + noise[:, 1:-2] + noise[:, :-3]) / 2
    made.tables[:, :, OWN] *= 1 + (noise + random.normal(0, 0.01, (ranks, 1)))[:, :, None]


def _hiccups(made, random):
    """They cost the job about 2% of its time, and some last for a few steps."""
    ranks, steps, _ = made.tables.shape
    step_seconds = made.tables[0, :, OWN].sum(axis=1).mean()
    for _ in range(random.poisson(steps / 200)):
        rank, step, phase = (random.integers(each) for each in (ranks, steps, len(USUAL)))
        seconds = step_seconds * random.lognormal(0.5, 0.8)
        made.tables[rank, step : step + random.choice([1, 1, 1, 2, 3]), phase] += seconds


def _rare_collections(made, random):
    ranks, steps, _ = made.tables.shape
    seconds = (random.random((ranks, steps)) < 0.01 / ranks) * 1.5 * made.tables[0, :, OWN].sum(1)
    made.tables[:, :, [OTHER, COLLECTING]] += seconds[:, :, None]


def _shared_changes(made, random):
    """All ranks together: every fifth step is long, and the pace swings by a tenth."""
    steps = made.tables.shape[1]
    made.tables[:, ::5, COMPUTE] *= 3
    swing = 1 + 0.05 * np.sin(np.arange(steps) / random.uniform(20, 200))
    made.tables[:, :, COMPUTE] *= swing[:, None]


def _busy_machine(made, random):
    """One rank after another loses half of its CPU for some steps, as the scheduler tells."""
    ranks, steps, _ = made.tables.shape
    for _ in range(random.poisson(steps / 100)):
        begin = random.integers(steps)
        rows = made.tables[random.integers(ranks), begin : begin + random.integers(2, 30)]
        rows[:, STARVED] += rows[:, OWN].sum(axis=1) * 0.9
        rows[:, OWN] *= 2


def _accumulation(made, random):
    """Ranks differ in each batch, and meet only in every eighth, by when that has evened out."""
    uneven_sequences(made, random, 0.1)
    made.synchronised = lambda: _synchronised_every(made, 8)


def _synchronised_every(made, batches):
    own = made.tables[:, :, OWN].sum(axis=2)
    sums = own.reshape(len(own), -1, batches).sum(axis=2)
    own[:, batches - 1 :: batches] += sums.max(axis=0) - sums
    made.tables[:, :, WHOLE] = own
    return made


HEALTHY = {
    "lasting noise of 0.4%": _lasting_noise,
    "sequence lengths vary by 4%": lambda made, random: uneven_sequences(made, random, 0.04),
    "hiccups": _hiccups,
    "rare collections": _rare_collections,
    "changes on all ranks": _shared_changes,
    "a busy machine": _busy_machine,
    "accumulation": _accumulation,
}
LAYOUTS = (2, 1), (3, 1), (4, 1), (4, 2), (8, 1), (8, 4), (16, 2)


def healthy(kind, seed, steps):
    random = np.random.default_rng([seed, 1])
    ranks, stages = LAYOUTS[seed % len(LAYOUTS)]
    made = job(ranks, steps, random.choice([0.004, 0.01, 0.03]), seed, stages=stages)
    HEALTHY[kind](made, random)
    return made.synchronised()


def uneven(seed, steps):
    """No rank is at fault, though ranks do take turns: by their sequences, or by a coin's toss."""
    random = np.random.default_rng([seed, 2])
    ranks, stages = LAYOUTS[seed % len(LAYOUTS)]
    made = job(ranks, steps, 0.004, seed, stages=stages)
    if seed % 3:
        uneven_sequences(made, random, random.choice([0.14, 0.3]))
    else:
        is_long = random.random((ranks, steps, 1)) < random.choice([0.05, 0.2])
        made.tables[:, :, COMPUTE] *= 1 + 4 * is_long
    return made.synchronised()


@dataclass
class Fault:
    """A replay whose fault begins after `onset` steps, and how its one right line begins."""

    replay: Replay
    onset: int
    line: str


def _slow_rank(factor, spread=0.0, every=1):
    def plant(made, random, onset):
        rank = random.integers(len(made.tables))
        if spread:
            uneven_sequences(made, random, spread)
        made.tables[rank, onset::every, OWN] *= factor
        return f"STRAGGLER: rank {rank}, "

    return plant


def _slow_loader_unseen(made, random, onset):
    made.sees_waiting = False
    made.tables[1, onset:, DATA] += 0.05
    return "STRAGGLER: rank 1, data"


def _heavy_stage(made, random, onset):
    ranks = len(made.tables)
    made.stages = max(made.stages, 2 if ranks % 2 == 0 else ranks)
    made.tables[-(ranks // made.stages) :, :, COMPUTE] *= 1.6
    return f"IMBALANCE: stage {made.stages - 1}, "


def _turns(made, random, onset):
    ranks, steps, _ = made.tables.shape
    made.tables[:, onset:, COMPUTE] *= 1 + 4 * (random.random((ranks, steps - onset, 1)) < 0.25)
    return "IMBALANCE: ranks take turns"


def _collections(made, random, onset):
    ranks = len(made.tables)
    for rank in range(ranks):
        made.tables[rank, onset + 8 * rank :: 8 * ranks, [OTHER, COLLECTING]] += 0.25
    return "PAUSES: garbage collection"


def _loader_waits(made, random, onset):
    made.tables[:, onset::12, DATA] += 0.5
    return "PAUSES: waits for the loader"


def _checkpoints(made, random, onset):
    made.spans = {at: {"checkpoints": 0.8} for at in range(onset + 40, made.tables.shape[1], 40)}
    return "PAUSES: checkpoints"


def _slower_everywhere(made, random, onset):
    made.tables[:, onset:, BACKWARD] += 0.12
    return "SLOWDOWN: "


def _starved_of_data(made, random, onset):
    made.tables[:, :, DATA] += 0.2
    return "DATA-BOUND: "


FAULTS = {
    "a rank at twice the time": _slow_rank(2),
    "twice the time, sequences vary by 14%": _slow_rank(2, 0.14),
    "a rank 20% slower": _slow_rank(1.2),
    "20% slower, sequences vary by 7%": _slow_rank(1.2, 0.07),
    "20% slower, sequences vary by 14%": _slow_rank(1.2, 0.14),
    "a rank at twice the time in every third step": _slow_rank(2, every=3),
    "a slow loader, with waiting unseen": _slow_loader_unseen,
    "a heavier last stage": _heavy_stage,
    "ranks take turns": _turns,
    "staggered collections": _collections,
    "a loader's periodic waits": _loader_waits,
    "checkpoints": _checkpoints,
    "all ranks at twice the time": _slower_everywhere,
    "a loader that cannot keep up": _starved_of_data,
}
_ONSETS = {_heavy_stage: 0, _starved_of_data: 0, _slower_everywhere: 60}


def faulty(kind, seed, steps=200):
    """`steps` follow the onset, which is the run's start for every second seed."""
    random = np.random.default_rng([seed, 3])
    ranks, stages = LAYOUTS[seed % len(LAYOUTS)]
    onset = _ONSETS.get(FAULTS[kind], 0 if seed % 2 else 60)
    made = job(ranks, onset + steps, random.choice([0.004, 0.01, 0.03]), seed, stages=stages)
    line = FAULTS[kind](made, random, onset)
    return Fault(made.synchronised(), onset, line)
