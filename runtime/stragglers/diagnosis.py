"""On rank 0: weighs the ranks' digests, says each cause once, and adds up what it costs."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from ...analysis.diagnosis.causes import Causes, cost_of, find_causes
from ...analysis.diagnosis.slow_ranks import lower_median
from ...analysis.diagnosis.thresholds import THRESHOLDS, Thresholds
from ...common.formatting import rank_list
from ..run.finding import Finding
from ..steps.phases import DATA, WAITING
from . import losses, wording
from .job_table import JobTable
from .losses import LossName
from .pause_log import PauseLog
from .slow_rank import SlowRank, explain
from .slowdown import Slowdowns
from .step_log import Digest, Interval, RankFacts
from .step_table import STARVED, WHOLE, Table

_SURENESS_ON_THE_SAME_HOST = 0.5


class PaceDiagnosis:
    def __init__(self, world_size: int, thresholds: Thresholds = THRESHOLDS) -> None:
        self.named: dict[int, LossName] = {}
        """The stragglers. Each is named once, until it has recovered."""
        self.seconds = 0.0
        """Of the training that has been weighed."""
        self._thresholds = thresholds
        self._table = JobTable(world_size)
        self._pauses = PauseLog(thresholds.pauses)
        self._slowdowns = Slowdowns(thresholds.slowdown)
        self._longer_waits: Finding | None = None
        self._batches = 0.0
        self._explained_at = -math.inf
        self._phases: dict[int, str] = {}
        self._slow_since: dict[int, float] = {}
        self._last_slow: dict[int, float] = {}
        self._lost: defaultdict[LossName, float] = defaultdict(float)
        self._counted_until: dict[str, int] = {}
        self._said: set[object] = set()

    def add(
        self, interval: Interval, digests: Iterable[tuple[int, RankFacts, Digest]]
    ) -> list[Finding]:
        """The new findings. The digests are all of the interval's steps."""
        table, findings = self._table, list[Finding]()
        for rank, facts, digest in digests:
            table.hear(rank, facts, digest)
            self._pauses.hear(rank, digest.pauses)
        batches = float(interval.batches[-1]) - self._batches
        self.seconds = float(interval.elapsed[-1])
        new, data_seconds = table.take_in(interval, batches)
        self._batches += batches * bool(new)  # Or else the next steps stand for these too.
        self._lost[losses.DATA_WAITS] += data_seconds
        suspects = []
        if is_compared := new and sum(map(len, table.equals)) > 1:
            causes = self._find_causes()
            findings = self._stragglers(causes) + self._imbalances(causes)
            suspects = [each.row for each in causes.suspects]
        paused, in_steps = self._pauses.judge(interval, self.named, suspects)
        if is_compared and table.sees_waiting:
            # What even the slowest rank waits. Under a pause, all others wait for that.
            rest = table.step_seconds[-new:] - table.work[:, -new:].max(axis=0)
            has_stages = sum(len(each.stages) for each in table.layout) > 1
            name = losses.PIPELINE if has_stages else losses.COMMUNICATION
            self._lost[name] += rest.mean() * batches - in_steps
        if findings or paused or self._slow_since:
            self._explained_at = self.seconds
        waits, self._longer_waits = self._longer_waits, None
        return findings + paused + ([waits] if waits and not self._explains_waits() else [])

    def add_own(self, steps: Table) -> list[Finding]:
        """The findings on the whole job in rank 0's own steps that no other line explains."""
        findings = []
        for finding in self._slowdowns.add(steps):
            if finding.phase == WAITING:
                self._longer_waits = finding  # The other ranks' digests may yet explain them.
            elif finding.phase not in self._phases.values():
                findings.append(finding)
                if finding.kind == "slowdown" and finding.phase != DATA:  # That is a loss already.
                    self._slowdowns.count_the_last()
        return findings

    def lost(self) -> dict[LossName, float]:
        lost = {name: float(each) for name, each in self._lost.items()} | self._pauses.lost()
        return lost | {losses.SLOWDOWN: self._slowdowns.lost_seconds}

    def said(self) -> set[LossName]:
        """The losses that have had a line of their own."""
        own = {name for name in self._lost if name.kind in ("straggler", "imbalance")}
        return own | self._pauses.said()

    def _explains_waits(self) -> bool:
        change, rules = self._slowdowns.last, self._thresholds.slowdown
        paused = self._table.paused[:, -rules.least_blocks * rules.block_steps :].max(axis=0)
        growth = (change.after - change.before) * len(paused)
        # A line from long before must not hide that the network has become slower.
        is_recent = self.seconds - self._explained_at <= 2 * change.seconds
        return is_recent or bool(paused.sum(dtype=float) > rules.most_paused_share * growth)

    def _find_causes(self) -> Causes:
        table = self._table
        causes = find_causes(
            table.work, table.step_seconds, table.equals, table.paused, self._thresholds
        )
        for stage in causes.heavy_stages:
            # A stage's share of the work does not change, so one that falls behind is a straggler.
            like = stage.was_like
            if like is not None and len(table.equals[stage.stage]) <= len(table.equals[like]):
                table.join(stage.stage, like)
                return self._find_causes()
        return causes

    def _stragglers(self, causes: Causes) -> list[Finding]:
        table, rules, slow = self._table, self._thresholds.straggler, causes.stragglers
        self._slow_since = {each.row: self._slow_since.get(each.row, self.seconds) for each in slow}
        self._last_slow |= {each.row: self._batches for each in slow}
        for rank in list(self.named):
            if self._batches - self._last_slow[rank] > rules.steps_to_recover:
                del self.named[rank], self._last_slow[rank], self._phases[rank]
        fresh = [(each, self._explain(each.row, each.steps)) for each in slow]
        new = {
            why.rank: (each.steps, why)
            for each, why in fresh
            if why
            and (
                not why.may_be_crowded
                or self.seconds - self._slow_since[why.rank] >= rules.starved_patience_seconds
            )
        }
        hosts = {table.hosts[rank] for rank in new}
        for each in causes.suspects if new else ():
            is_likely = 1 > each.sureness >= _SURENESS_ON_THE_SAME_HOST
            if is_likely and table.hosts[each.row] in hosts:
                why = self._explain(each.row, each.steps)
                new |= {why.rank: (each.steps, why)} if why and not why.may_be_crowded else {}
        findings = [self._name(list(new.values()), causes)] if new else []
        if named := [each for each in slow if each.row in self.named]:
            steps = max(each.steps for each in named)
            worst = max(named, key=lambda each: table.work[each.row, -4:].sum())
            self._count("straggler", self.named[worst.row], causes.costs.stragglers, steps)
        return findings

    def _explain(self, rank: int, steps: int) -> SlowRank | None:
        if rank in self.named:
            return None
        table, rules = self._table, self._thresholds.straggler
        return explain(rank, *table.typical(rank, steps), table.sees_waiting, rules)

    def _name(self, new: list[tuple[int, SlowRank]], causes: Causes) -> Finding:
        table = self._table
        new.sort(key=lambda each: each[1].others_seconds - each[1].seconds)
        (steps, worst), ranks = new[0], [why.rank for _, why in new]
        name = LossName("straggler", f"{rank_list(ranks)} slow in {worst.phase}", tuple(ranks))
        self.named |= dict.fromkeys(ranks, name)
        self._phases |= {why.rank: why.phase for _, why in new}
        self._last_slow |= dict.fromkeys(ranks, self._batches)
        self._pauses.forget_spikes_of(set(ranks))
        host, sizes = table.hosts[worst.rank], Counter(filter(None, table.hosts))
        slow_there = sum(table.hosts[rank] == host for rank in self.named)
        fills_host = slow_there if len(sizes) > 1 and 1 < slow_there == sizes[host] else 0
        # Of so few steps, one in which all ranks waited for something else would hide the cost.
        slowest = table.work[:, -steps:].max(axis=0)
        step_seconds = slowest + lower_median(table.step_seconds[-steps:] - slowest)
        cost = cost_of(causes.costs.stragglers, step_seconds, steps)
        return wording.of_straggler(worst, ranks[1:], cost, host, fills_host, table.unit)

    def _imbalances(self, causes: Causes) -> list[Finding]:
        table, rules, findings = self._table, self._thresholds.imbalance, list[Finding]()
        if not (causes.heavy_stages or causes.turns):
            return []
        # A busy machine makes ranks differ by about as long as they queue for a CPU.
        starved, whole = np.nanmean(table.details[:, -1, [STARVED, WHOLE]], axis=0, dtype="f4")
        by_chance = starved / whole
        if (
            causes.heavy_stages
            and causes.heavy_stages[0].cost - by_chance >= rules.least_stage_cost
        ):
            equals = table.layout[causes.heavy_stages[0].stage]
            name = LossName("imbalance", f"heavier {wording.stage_name(equals)}", (*equals.ranks,))
            self._count("stages", name, causes.costs.stages, causes.heavy_stages[0].steps)
            heavy = {table.layout[each.stage].stages for each in causes.heavy_stages}
            if equals.stages not in self._said:
                self._said |= heavy
                findings.append(wording.of_heavy_stages(causes.heavy_stages, table.layout))
        if causes.turns and causes.turns.cost - 2 * by_chance >= rules.least_turns_cost:
            self._count("turns", losses.TURNS, causes.costs.turns, causes.turns.steps)
            if losses.TURNS not in self._said:
                self._said.add(losses.TURNS)
                findings.append(wording.of_turns(causes.turns))
        return findings

    def _count(self, series: str, name: LossName, lost: Table, steps: int) -> None:
        """Add the loss of those of the last steps that are not counted yet."""
        table = self._table
        steps = min(steps, table.count - self._counted_until.get(series, 0))
        self._counted_until[series] = table.count
        self._lost[name] += float(lost[-steps:] @ table.stands_for[-steps:])
