"""Watches a run's pace: stragglers between ranks, and slowdowns of the whole job.

Rank 0 names a step, each rank posts a digest of its steps up to there, and rank 0 compares them.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import msgspec
import numpy as np

from ...formats.stored import RankPace
from ..ranks.link import RankLink, Topic
from ..run.finding import Finding
from ..steps.phases import WAITING
from ..steps.recorder import Position, Step
from .detector import LONG_WINDOW, SHORT_WINDOW, Stragglers, digest
from .slowdown import Slowdowns
from .step_table import COLUMNS, OWN, WHOLE, Table, table_of

_WARM_UP_STEPS = 2
_KEPT_STEPS = 4 * LONG_WINDOW
_SECONDS_BETWEEN_QUESTIONS_IN_A_FILE = 5.0, 300.0


class _PacePost(msgspec.Struct, array_like=True, gc=False):
    host: str
    phase: str
    phase_seconds: float
    train_step: int
    step_seconds: float | None
    own_seconds: float | None
    asked: int  # The count of steps with which `digest` ends.
    digest: bytes


_PACE = Topic("pace", _PacePost, int)


class PaceWatch:
    def __init__(
        self,
        link: RankLink,
        host: str,
        report: Callable[[Finding], None],
        clock: Callable[[], float],
    ) -> None:
        self._link, self._host, self._report, self._clock = link, host, report, clock
        self._slowdowns = Slowdowns()
        self._stragglers = Stragglers()
        self._recent: Table = np.empty((0, COLUMNS), np.float32)
        self._count = self._train_step = self._readings = 0
        self._warm_up_left = _WARM_UP_STEPS
        self._answer = 0, b""
        self._began, self._asked_at = clock(), -math.inf
        self._is_asking = False

    def add(self, steps: list[Step], starved_share: float, is_disturbed: bool) -> None:
        warm_up = min(self._warm_up_left, len(steps))
        self._warm_up_left -= warm_up
        if not (steps := steps[warm_up:]):
            return
        self._train_step, table = steps[-1].number, table_of(steps, starved_share)
        if self._link.has_store:
            self._count += len(table)
            self._recent = np.concatenate([self._recent, table])[-_KEPT_STEPS:]
        else:  # Steps that were folded count one by one.
            table = table.repeat([step.batches for step in steps], axis=0)
        for finding in (
            self._slowdowns.add(table) if self._link.rank == 0 and not is_disturbed else ()
        ):
            named = self._stragglers.named.values()  # A STRAGGLER line has said it better.
            if not any(finding.phase in (WAITING, straggler.phase) for straggler in named):
                self._report(replace(finding, train_step=self._train_step))

    def exchange(self, at: Position) -> None:
        """Answer rank 0's question, and on rank 0 weigh the answers and ask the next."""
        link, now = self._link, self._clock()
        asked = link.announced(_PACE) or 0
        is_new = self._answer[0] < asked <= self._count
        if is_new:
            end = max(len(self._recent) - (self._count - asked), 0)
            self._answer = asked, digest(self._recent[:end]).tobytes()
        last = self._recent[-20:]
        medians = _median(last[:, WHOLE]), _median(last[:, OWN].sum(axis=1))
        post = _PacePost(self._host, at.phase, now - at.since, at.step, *medians, *self._answer)
        is_quick = link.round_seconds < link.beat_seconds or link.is_sparing
        link.post(_PACE, post, urgent=is_new and is_quick)
        if link.rank == 0 and link.readings != self._readings:
            self._readings = link.readings
            if self._is_asking:
                self._compare(asked, now)
            if not self._is_asking:
                self._ask(asked, now)

    def overview(self) -> list[RankPace]:
        """On rank 0: the rows of ranks.json."""
        rows = [
            RankPace(
                rank=rank,
                host=post.host,
                phase=post.phase,
                phase_seconds=round(post.phase_seconds, 3),
                train_step=post.train_step,
                step_seconds=post.step_seconds,
                own_seconds=post.own_seconds,
                heard_seconds=None if self._link.is_sparing else round(age, 3),
            )
            for rank, post, age in self._link.posts(_PACE)
        ]
        return sorted(rows, key=lambda row: row.rank)

    def _ask(self, asked: int, now: float) -> None:
        shortest, longest = _SECONDS_BETWEEN_QUESTIONS_IN_A_FILE
        pause = min(max(self._asked_at - self._began, shortest), longest) * self._link.is_sparing
        if self._count > max(asked, SHORT_WINDOW - 1) and now - self._asked_at >= pause:
            # Where steps are very short, ranks would have dropped this one before they heard.
            on_the_way = 2 * self._link.round_seconds / max(self._recent[:, WHOLE].mean(), 1e-6)
            self._link.announce(_PACE, self._count + max(int(on_the_way) - LONG_WINDOW, 0))
            self._is_asking, self._asked_at = True, now

    def _compare(self, asked: int, now: float) -> None:
        link = self._link
        # A rank that has stopped answering must not blind us to the rest.
        is_patient = now - self._asked_at < 2 * link.silent_after
        if is_patient and any(post.asked != asked for _, post, _ in link.posts(_PACE)):
            return
        self._is_asking, own = False, self._answer[1]
        digests, hosts = bytearray(), dict[int, str]()
        for rank, post, _ in link.posts(_PACE):
            if post.asked == asked and len(post.digest) == len(own):
                digests += post.digest
                hosts[rank] = post.host
        rows = np.frombuffer(digests, np.float16).reshape(len(hosts), len(own) // 2)
        if found := self._stragglers.check(list(hosts), rows, asked, now):
            worst, *others = found
            also = [each.rank for each in others]
            self._report(worst.finding(hosts[worst.rank], also, self._train_step))


def _median(values: Table) -> float | None:
    return round(float(np.sort(values)[len(values) // 2]), 6) if len(values) else None
