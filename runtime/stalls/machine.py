"""The stall protocol as one rank lives it. It has no thread, and no clock but the one it is given.

    HEALTHY <-> SLOW -> STALLED -> JUDGED -> ABORTING
                          ^ |        |          ^
                          | v        v          |
                          CUT_OFF <--+----------+

A rank that moves on to another phase is HEALTHY again, from any state but the last.
"""

import math
from collections.abc import Callable

from msgspec.structs import replace

from ...analysis.hangs.snapshot import Snapshot
from ...formats.stall_report import START_UP
from ..ranks.link import RankLink
from .judge import Judge
from .local_rank import ThisRank
from .messages import STALLS, Ruling, StallState, Status

HEALTHY, SLOW, STALLED, JUDGED, CUT_OFF, ABORTING, LEFT = StallState
_STORE_SECONDS = 2.0  # Beyond a round: a store that is silent for this long in a stall is gone.
_RECOVERY_SECONDS = 3.0  # A store's host that was frozen, and so has been named, may move on.
_LONE_ABORT_SECONDS = 4.0


class StallMachine:
    """`judge` acts while this rank leads."""

    def __init__(
        self,
        local: ThisRank,
        link: RankLink,
        judge: Judge,
        clock: Callable[[], float],
    ) -> None:
        self.state, self.ruling = HEALTHY, Ruling()
        self.is_ready_to_exit = False
        self._local, self._link, self._judge = local, link, judge
        self._limits, self._clock = local.limits, clock
        self._status: Status | None = None
        self._bulletins = self._last_inquiry = 0
        self._wait_until = self._promised_until = self._posted_at = -math.inf
        self._posted_news: object = None
        self._has_heard_of_no_abort = False
        self._begin_stay()

    def _begin_stay(self) -> None:
        self._stalled_at = math.inf
        self._asked_in: int | None = None
        self._evidence: bytes | None = None
        self._has_dumped = False

    @property
    def is_in_stall(self) -> bool:
        """Its own, or one of another rank that this one has stood in since it was asked."""
        return self.state.is_stall or (self.ruling.is_stalled and self._asked_in is not None)

    def advance(self) -> StallState:
        """Take one look, and tell the others what they need."""
        before = self._status
        status = self._local.look(self.ruling.unresponsive if self._limits.aborts else ())
        if before and before.since != status.since and self.state is not ABORTING:
            self.state = HEALTHY
            self._begin_stay()
        self._hear()
        self.state = self._next_state(status)
        if self.state.is_stall:
            self._stalled_at = min(self._stalled_at, self._clock())
        self._post(status)
        if self._link.is_leading and self._link.is_linked:
            self._judge.review()
        elif status.is_lingering and (self._local.may_be_waiting or self.state.is_stall):
            self._link.offer_to_lead()
        return self.state

    def promise(self, seconds: float) -> None:
        """From the training thread: a phase begins that may hold the GIL for this long."""
        if self._status and self._is_news_to_promise(seconds):
            self._promised_until = self._clock() + seconds
            self._link.post(STALLS, replace(self._status, patience=seconds), urgent=True)

    def leave(self, last: Status, farewell: Snapshot) -> None:
        self.state, evidence = LEFT, farewell.packed()
        status = replace(last, state=LEFT, patience=-math.inf, evidence=evidence, is_final=True)
        self._link.post(STALLS, status, urgent=True)
        if self._link.rank == 0:
            self._link.announce(STALLS, Ruling(inquiry=self.ruling.inquiry, first_rank=status))

    def _hear(self) -> None:
        bulletins = self._link.bulletins
        if bulletins == self._bulletins or not (ruling := self._link.announced(STALLS)):
            return
        if ruling.inquiry > self._last_inquiry:
            self._asked_in = self._last_inquiry = ruling.inquiry
        if not (ruling.is_open or ruling.is_stalled or ruling.is_deadlock):
            self._asked_in = None
        self._has_heard_of_no_abort |= not ruling.aborts
        self.ruling, self._bulletins = ruling, bulletins
        self._wait_until = self._clock() + ruling.patience

    def _next_state(self, status: Status) -> StallState:
        state, link, limits = self.state, self._link, self._limits
        # An order that was there before this rank came cannot be meant for it.
        if state is ABORTING or (self.ruling.aborts and self._has_heard_of_no_abort):
            return ABORTING
        has_verdict = self._asked_in == self.ruling.judged
        if not state.is_stall:
            if self._is_overdue(status) or (has_verdict and self.ruling.is_deadlock):
                return JUDGED if has_verdict else STALLED
            reading = self._local.reading
            is_slow = reading.seconds > reading.slow_after and not status.is_waiting
            return SLOW if is_slow else HEALTHY
        stalled_for = self._clock() - self._stalled_at
        silence = min(stalled_for, link.store_silence)
        if not link.is_linked or silence > link.round_seconds + _STORE_SECONDS:
            # A rank that has never had a link cannot know whether another is within its limits.
            blind = limits.grace_seconds * (not link.is_linked and self._local.may_be_waiting)
            is_due = stalled_for > limits.abort_seconds + _LONE_ABORT_SECONDS + blind
            return ABORTING if limits.aborts and is_due and not status.work else CUT_OFF
        if has_verdict:
            return JUDGED
        if state is CUT_OFF and link.steady_seconds > _RECOVERY_SECONDS:
            return STALLED
        return state

    def _is_overdue(self, status: Status) -> bool:
        local = self._local
        is_excused = local.may_be_waiting and self._clock() < self._wait_until
        # A start-up may take as long as it likes, until others wait for it.
        is_excused |= status.phase == START_UP and not status.is_blocked
        is_late = local.reading.seconds > local.reading.limit and not is_excused
        return is_late or local.times_out_in is not None

    def _post(self, status: Status) -> None:
        link, now = self._link, self._clock()
        is_witness = self.ruling.is_witness(link.rank, status) or link.is_leading
        if not (is_witness and (self.state is STALLED or self.ruling.is_open)):
            self._evidence, self._has_dumped = None, False
        elif self._evidence is None:
            self._evidence = self._local.snapshot(with_dump=False).packed()
        # A dump can freeze the process, so the first answer must be out, and the judge goes last.
        elif (
            not self._has_dumped
            and link.flush()
            and (not link.is_leading or self._judge.has_all_other_answers)
        ):
            self._evidence, self._has_dumped = self._local.snapshot(with_dump=True).packed(), True
        status.state, status.stalled_for = self.state, max(now - self._stalled_at, 0.0)
        status.inquiry, status.judged = self._last_inquiry, self.ruling.judged
        status.evidence = self._evidence
        status.is_final = self.is_ready_to_exit if self.state is ABORTING else self._has_dumped
        stay = status.is_lingering and (status.since, status.is_waiting, status.is_blocked)
        state = (
            self.state if is_witness else HEALTHY
        )  # The heartbeat tells of the others soon enough.
        standing = state, state is STALLED and status.judged
        news = (standing, stay, self._evidence, status.is_final, status.work is None)
        is_called_for = self.state.is_stall or self.ruling.is_stalled or self.ruling.is_open
        urgent = (
            news != self._posted_news
            or (self.ruling.someone_waits and self._is_news_to_promise(status.patience))
            or (link.is_sparing and is_called_for and now - self._posted_at > link.beat_seconds)
        )
        if urgent or not link.is_sparing:
            self._promised_until, self._posted_at = now + status.patience, now
        self._status, self._posted_news = status, news
        link.post(STALLS, status, urgent)

    def _is_news_to_promise(self, seconds: float) -> bool:
        margin = max(self._limits.notice_seconds, seconds / 4)
        return seconds > 0 and self._clock() + seconds - self._promised_until >= margin
