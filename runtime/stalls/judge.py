"""The leader's part of the stall protocol: it asks for evidence, gives the verdict and aborts."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from ...analysis.hangs.snapshot import Snapshot
from ...analysis.hangs.verdict import StallVerdict, judge
from ...common.log import warn
from ...formats.stall_report import RankState
from ..ranks.link import RankLink
from .messages import STALLS, Ruling, StallState, Status
from .timer import Limits

_FEW_RANKS = 8  # Their posts are weighed at every look, since this rank's own may have changed.
_MOST_SLOW_RANKS = 8
_MOST_UNRESPONSIVE = 256
_DUMP_SECONDS = 2.0
_SETTLE_SECONDS = 1.0  # Ranks that have just been freed, or have found the store again, say so.
_NEIGHBOURS_SECONDS = 2.5  # They must have looked at an unresponsive rank's work.


class Judge:
    def __init__(
        self,
        link: RankLink,
        limits: Limits,
        clock: Callable[[], float],
        announce: Callable[[StallVerdict, list[Snapshot], str], None],
    ) -> None:
        self.has_all_other_answers = False
        self._link, self._limits, self._clock, self._announce = link, limits, clock, announce
        self._readings, self._read_at = -1, clock()
        self._wait_until = self._announced_until = -math.inf
        self._opened_at = self._answered_at = self._judged_at = -math.inf
        self._examined: object = None
        self._named: object = None
        self._spared_in = -1

    def review(self) -> None:
        """Call at each look while this rank leads. It carries on from any earlier leader."""
        link, now = self._link, self._clock()
        before = link.announced(STALLS) or Ruling()
        ruling = replace(before)
        if is_fresh := link.readings != self._readings:
            self._readings, self._read_at = link.readings, now
        if is_fresh or link.world_size <= _FEW_RANKS:
            self._weigh_posts(ruling)
        is_near = ruling.someone_waits and abs(self._wait_until - now) < link.round_seconds
        link.reads_eagerly = is_near or ruling.is_open or ruling.aborts
        is_news = replace(ruling, first_rank=before.first_rank) != before or not before.first_rank
        is_news |= ruling.someone_waits and self._wait_until > max(
            self._announced_until + self._limits.notice_seconds, now
        )
        if is_news:
            self._announced_until = self._wait_until
        ruling.patience = self._wait_until - now
        link.announce(STALLS, ruling, urgent=is_news)

    def _weigh_posts(self, ruling: Ruling) -> None:
        link, now = self._link, self._clock()
        ranks: dict[int, Status] = {}
        silent: set[int] = set()
        for rank, status, age in link.posts(STALLS):
            ranks[rank] = status
            status.patience -= age + (now - self._read_at) * (rank != link.rank)
            # Through a file, a rank posts regularly only from an inquiry on.
            unheard = min(age, now - self._opened_at) if link.is_sparing else age
            if unheard > link.silent_after and status.state is not StallState.LEFT:
                silent.add(rank)
        statuses = list(ranks.values())
        self._wait_until = now + max(status.patience for status in statuses)
        ruling.first_rank = (
            replace(ranks[0], evidence=None) if link.rank == 0 else ruling.first_rank
        )
        ruling.is_stalled = any(status.state.is_stall for status in statuses)
        ruling.someone_waits = any(status.is_lingering for status in statuses)
        slow = [rank for rank, status in ranks.items() if status.state is StallState.SLOW]
        ruling.slow_ranks = tuple(sorted(slow)[:_MOST_SLOW_RANKS])
        all_blocked = sum(status.is_blocked for status in statuses) == link.world_size
        ruling.is_deadlock &= all_blocked
        gone = silent | {rank for rank, status in ranks.items() if status.state is StallState.LEFT}
        processes = tuple(ranks[rank].process for rank in sorted(gone)[:_MOST_UNRESPONSIVE])
        if ruling.aborts:
            heard = (status for rank, status in ranks.items() if rank not in gone)
            ruling.all_are_ready = all(s.state is StallState.ABORTING and s.is_final for s in heard)
        elif ruling.is_open:
            self._hear_answers(ruling, ranks, gone)
        elif self._needs_inquiry(ruling, ranks, silent, all_blocked and not ruling.is_stalled):
            ruling.inquiry = max(ruling.inquiry, *(status.inquiry for status in statuses)) + 1
            ruling.is_open, self.has_all_other_answers = True, False
            ruling.asks_all = not gone and all(status.is_waiting for status in statuses)
            self._opened_at, self._answered_at = now, math.inf
        else:
            ruling.unresponsive = processes if ruling.is_stalled else ()
            ruling.aborts = self._limits.aborts and self._is_time_to_abort(ruling, ranks, gone)

    def _needs_inquiry(
        self, ruling: Ruling, ranks: dict[int, Status], silent: set[int], all_blocked: bool
    ) -> bool:
        """For a stall without a verdict, and once for a standstill that may be a deadlock."""
        stays = all_blocked and [status.since for status in ranks.values()]
        is_new, self._examined = bool(stays) and stays != self._examined, stays
        return is_new or _has_unjudged(ruling, ranks, silent)

    def _hear_answers(self, ruling: Ruling, ranks: dict[int, Status], gone: set[int]) -> None:
        link, now = self._link, self._clock()
        asked = {r: s for r, s in ranks.items() if r not in gone and ruling.is_witness(r, s)}
        if not all(status.evidence for status in asked.values()):
            return
        self._answered_at = min(self._answered_at, now)
        unfinished = {rank for rank, status in asked.items() if not status.is_final}
        self.has_all_other_answers = unfinished <= {link.rank}
        if (
            unfinished
            and now - self._answered_at
            < _DUMP_SECONDS + 2 * link.round_seconds * self.has_all_other_answers
        ):
            return
        if link.steady_seconds < _SETTLE_SECONDS:
            return
        snapshots = [
            ranks[rank].snapshot(rank, rank not in gone)
            if rank in ranks
            else Snapshot(RankState(rank, "unwatched"))
            for rank in range(link.world_size)
        ]
        verdict = judge(snapshots)
        if verdict.cause == "late" and now - self._opened_at < _SETTLE_SECONDS:
            return
        is_plain = verdict.cause != "late" and any(
            c.activity != "waiting" for c in verdict.culprits
        )
        if not is_plain and len(asked) + len(gone) < len(ranks):
            ruling.asks_all, self._answered_at, self.has_all_other_answers = True, math.inf, False
            return
        ruling.is_open = ruling.asks_all = False
        ruling.is_deadlock = all(s.is_blocked for s in ranks.values()) and verdict.is_deadlock
        if ruling.is_deadlock or _has_unjudged(ruling, ranks, gone):
            ruling.judged, self._judged_at = ruling.inquiry, now
            culprits = [(each.rank, ranks[each.rank].since) for each in verdict.culprits]
            if not culprits or culprits != self._named:
                self._named = culprits
                self._announce(verdict, snapshots, str(ruling.inquiry))

    def _is_time_to_abort(self, ruling: Ruling, ranks: dict[int, Status], gone: set[int]) -> bool:
        judged = (status for status in ranks.values() if status.state is StallState.JUDGED)
        if not any(status.stalled_for >= self._limits.abort_seconds for status in judged):
            return False
        for rank, status in ranks.items():
            if status.work and self._spared_in != ruling.inquiry:
                self._spared_in = ruling.inquiry
                warn(f"no abort while rank {rank} shows work: {status.work}")
            is_in_a_pause = rank in gone or (status.is_lingering and not status.is_waiting)
            if status.work or (is_in_a_pause and status.patience > 0):
                return False
        looked_for = self._clock() - self._judged_at - 2 * self._link.round_seconds
        return not ruling.unresponsive or looked_for > _NEIGHBOURS_SECONDS


def _has_unjudged(ruling: Ruling, ranks: dict[int, Status], silent: set[int]) -> bool:
    """A rank that has not yet heard the last verdict may be covered by it."""
    return any(
        status.state is StallState.STALLED and status.judged == ruling.judged and rank not in silent
        for rank, status in ranks.items()
    )
