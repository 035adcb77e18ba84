"""Watches a run's pace: why ranks wait for each other, pauses, and slowdowns of the whole job.

Rank 0 names some steps, each rank posts a digest of them, and rank 0 weighs those.
"""

import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice, takewhile

import msgspec
import numpy as np

from ...analysis.diagnosis.thresholds import THRESHOLDS
from ...formats.events import Loss
from ...formats.stored import RankPace
from ..ranks.link import RankLink, Topic
from ..run.finding import Finding
from ..steps.phases import FIRST_FETCH
from ..steps.recorder import Position, Span, Step
from . import losses
from .diagnosis import PaceDiagnosis
from .garbage import CollectionTimer
from .job_table import steps_in_a_digest
from .pauses import cause_of
from .step_log import KEPT_STEPS, Digest, RankFacts, StepLog
from .step_table import row_of

_WARM_UP_STEPS = 1
_MOST_UNREAD_STEPS = 256
_SECONDS_BETWEEN_QUESTIONS = 4.0
_SECONDS_BETWEEN_QUESTIONS_IN_A_FILE = 5.0, 300.0
_FIRST_STEPS = 6
_SLOWER_THAN_USUAL = 1.12
_HURRIED_FIRST_STEPS = 32
_MUCH_SLOWER_THAN_USUAL = 1.4


class _PacePost(msgspec.Struct, array_like=True, gc=False):
    phase: str
    phase_seconds: float
    train_step: int
    step_seconds: float | None
    own_seconds: float | None
    facts: RankFacts
    until: int  # The count of steps with which `digest` ends.
    digest: Digest | None


_PACE = Topic("pace", _PacePost, tuple[int, int])


class PaceWatch:
    def __init__(
        self,
        link: RankLink,
        facts: Callable[[], RankFacts],
        report: Callable[[Finding], None],
        clock: Callable[[], float],
    ) -> None:
        self.collections = CollectionTimer(clock)
        """It times them while it is entered."""
        self._current_facts, self._facts = facts, facts()
        self._link, self._report, self._clock = link, report, clock
        self._log = StepLog(THRESHOLDS.pauses)
        self._diagnosis = PaceDiagnosis(link.world_size if self._leads_others else 1)
        self._most_steps = steps_in_a_digest(link.world_size)
        self._unread: list[tuple[Step, float, float | None, bool]] = []
        self._spans: deque[Span] = deque(maxlen=KEPT_STEPS)
        self._recent: deque[Step] = deque(maxlen=64)
        self._count = self._train_step = self._readings = 0
        self._warm_up_left = _WARM_UP_STEPS
        self._answer: tuple[int, Digest | None] = 0, None
        self._began = self._answered_at = clock()
        self._asked_at = self._posted_at = -math.inf
        self._is_asking = self._is_stalled = False
        self._stalled_seconds = 0.0

    @property
    def _leads_others(self) -> bool:
        return self._link.has_store and self._link.rank == 0

    @property
    def _seconds_between_questions(self) -> float:
        """A short run is weighed nearly to its end."""
        return min(_SECONDS_BETWEEN_QUESTIONS, self._diagnosis.seconds / 8)

    def add(
        self,
        steps: list[Step],
        starved_share: float,
        is_disturbed: bool,
        computing_share: float | None = None,
        spans: Iterable[Span] = (),
    ) -> None:
        """This runs in every tick, so it only notes the steps. They are read many at a time.

        The shares are the training thread's, and `computing_share` is for a job on the CPU.
        """
        self._spans += spans
        is_disturbed, self._is_stalled = is_disturbed or self._is_stalled, False
        if warm_up := min(self._warm_up_left, len(steps)):
            self._warm_up_left -= warm_up
            self.collections.take(steps[warm_up - 1].ended)
            self._spans = deque(
                (span for span in self._spans if span.step >= steps[warm_up - 1].number), KEPT_STEPS
            )
        if not (steps := steps[warm_up:]):
            return
        self._unread += [(step, starved_share, computing_share, is_disturbed) for step in steps]
        self._recent += steps
        self._count += len(steps)
        self._train_step = steps[-1].number
        is_full = len(self._unread) >= _MOST_UNREAD_STEPS
        if self._link.has_store:
            is_early = self._count < _HURRIED_FIRST_STEPS
            if is_early or self._is_eager() or self._has_slowed(2, _MUCH_SLOWER_THAN_USUAL):
                self._link.hurry()
            if is_full:
                self._read_steps()
        elif is_full or self._clock() - self._asked_at >= self._seconds_between_questions:
            self._weigh_alone()

    def note_finding(self, finding: Finding) -> None:
        """A stall is a loss of its own, so its step is left out of all the others."""
        self._is_stalled |= finding.kind == "stall"
        if finding.kind == "recovered":
            self._stalled_seconds += finding.figures.get("seconds") or 0.0

    def exchange(self, at: Position) -> None:
        """Answer rank 0's question, and on rank 0 weigh the answers and ask the next."""
        link, now = self._link, self._clock()
        after, until = link.announced(_PACE) or (0, 0)
        if is_new := self._answer[0] < until <= self._count:
            self._answer, self._answered_at = (until, self._digest(after, until)), now
        if is_new or now - self._posted_at >= link.beat_seconds / 2:
            self._post(at, now, is_new)
        if link.rank == 0 and link.readings != self._readings:
            self._readings = link.readings
            if self._is_asking and self._answer[0] == until:
                self._weigh(after, until, now)
        if link.rank == 0 and not self._is_asking:
            self._ask(until, now)

    def losses(self) -> list[Loss]:
        """On rank 0, at the end: the largest of the whole run, in order."""
        if not self._link.has_store and self._count > self._answer[0]:
            self._weigh_alone()
        lost = self._diagnosis.lost()
        lost[losses.STALLS] = self._stalled_seconds
        seconds = self._diagnosis.seconds + self._stalled_seconds
        return losses.largest(lost, seconds, self._diagnosis.said())

    def overview(self) -> list[RankPace]:
        """On rank 0: the rows of ranks.json."""
        rows = [
            RankPace(
                rank=rank,
                host=sys.intern(post.facts.host),
                phase=sys.intern(post.phase),
                phase_seconds=round(post.phase_seconds, 3),
                train_step=post.train_step,
                step_seconds=post.step_seconds,
                own_seconds=post.own_seconds,
                heard_seconds=None if self._link.is_sparing else round(age, 3),
            )
            for rank, post, age in self._link.posts(_PACE)
        ]
        return sorted(rows, key=lambda row: row.rank)

    def _post(self, at: Position, now: float, is_answer: bool) -> None:
        link, last = self._link, list(islice(reversed(self._recent), 20))
        whole = _median([step.seconds / step.batches for step in last])
        own = _median([(step.seconds - sum(step.waited)) / step.batches for step in last])
        post = _PacePost(at.phase, now - at.since, at.step, whole, own, self._facts, *self._answer)
        is_quick = link.round_seconds < link.beat_seconds or link.is_sparing
        link.post(_PACE, post, urgent=is_answer and is_quick and link.rank > 0)
        self._posted_at = now

    def _digest(self, after: int, until: int) -> Digest | None:
        self._read_steps()
        return self._log.digest(after, until, self._most_steps)

    def _read_steps(self) -> None:
        unread, self._unread, spans = self._unread, [], self._spans
        if not unread:
            return
        self._facts = self._current_facts()
        rows, paused = [], dict[int, dict[str, float]]()
        for at, (step, starved, computing, _) in enumerate(unread):
            rows.append(row_of(step, starved, computing, self.collections.take(step.ended)))
            while spans and spans[0].step < step.number:
                span = spans.popleft()
                if cause := cause_of(span):
                    causes = paused.setdefault(at, {})
                    seconds = span.seconds * (span.phase != FIRST_FETCH)  # That is in the step.
                    causes[cause] = causes.get(cause, 0.0) + seconds
        batches = np.array([each[0].batches for each in unread])
        is_disturbed = np.array([each[-1] for each in unread])
        is_estimate = np.array([each[0].is_estimate for each in unread])
        table = np.array(rows) / batches[:, None]
        self._log.extend(
            table, batches, paused, is_disturbed, is_estimate, self._facts.sees_waiting
        )
        if self._link.rank == 0:
            # Without other ranks, very short steps are folded. They count one by one.
            repeats = (1 if self._link.has_store else batches) * ~is_disturbed
            self._tell(self._diagnosis.add_own(table.repeat(repeats, axis=0)))

    def _ask(self, asked: int, now: float) -> None:
        link, since = self._link, now - self._asked_at
        if not self._count or self._count < asked:
            return
        if link.is_sparing:
            shortest, longest = _SECONDS_BETWEEN_QUESTIONS_IN_A_FILE
            is_due = since >= min(max(self._asked_at - self._began, shortest), longest)
            until = self._count
        elif self._is_eager():
            # The step under way is asked for, so that the question is there when it ends.
            is_due, until = True, self._count + 1
        else:
            is_due = since >= self._seconds_between_questions
            until = self._count
        if is_due and until > asked:
            # Where steps are very short, ranks would have dropped this one before they heard.
            usual = _median([step.seconds for step in self._recent]) or 0.0
            on_the_way = int(2 * link.round_seconds / max(usual, 1e-6))
            link.announce(_PACE, (asked, until + max(on_the_way - KEPT_STEPS // 4, 0)))
            self._is_asking, self._asked_at = True, now

    def _is_eager(self) -> bool:
        """A straggler makes every rank's steps longer, unless it was there from the start."""
        return self._count < _FIRST_STEPS or self._has_slowed(3, _SLOWER_THAN_USUAL)

    def _has_slowed(self, steps: int, factor: float) -> bool:
        least = min(step.seconds for step in islice(reversed(self._recent), steps)) / factor
        return sum(step.seconds < least for step in self._recent) > len(self._recent) / 2

    def _weigh(self, after: int, until: int, now: float) -> None:
        link, own = self._link, self._answer[1]
        # A rank that has stopped answering must not blind us to the rest.
        is_patient = now - self._answered_at < 2 * link.silent_after
        if is_patient and not self._have_all_answered(until):
            return
        self._is_asking = False
        interval = self._log.interval(after, until, self._most_steps)

        def digests() -> Iterator[tuple[int, RankFacts, Digest]]:
            for rank, post, _ in link.posts(_PACE):
                if post.until == until and post.digest:
                    yield rank, post.facts, post.digest

        if own and len(interval.step_seconds) == min(until - after, self._most_steps):
            self._tell(self._diagnosis.add(interval, digests()))

    def _have_all_answered(self, until: int) -> bool:
        answers = takewhile(lambda each: each[1].until == until, self._link.posts(_PACE))
        return sum(1 for _ in answers) >= len(self._link.roster)

    def _weigh_alone(self) -> None:
        after, until, self._asked_at = self._answer[0], self._count, self._clock()
        self._answer = until, (digest := self._digest(after, until))
        if digest:
            interval = self._log.interval(after, until, self._most_steps)
            self._tell(self._diagnosis.add(interval, [(0, self._facts, digest)]))

    def _tell(self, findings: list[Finding]) -> None:
        for finding in findings:
            self._report(replace(finding, train_step=self._train_step))


def _median(values: list[float]) -> float | None:
    return round(sorted(values)[len(values) // 2], 6) if values else None
