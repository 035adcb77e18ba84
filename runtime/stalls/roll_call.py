"""Every rank's stacks on request, for `stepwatch stacks`. No limit is involved, and no verdict."""

import math
from collections import deque
from functools import partial

from ...analysis.hangs.report import build_report
from ...analysis.hangs.snapshot import Snapshot
from ...analysis.hangs.verdict import StallVerdict
from ...formats.stall_report import RankState
from ..ranks.link import Topic
from ..run.output import Output
from ..run.requests import STACKS, Inbox
from ..run.run import Run
from .local_rank import ThisRank
from .messages import STALLS
from .report_files import add_source

# The leader announces a call's number, or 0. A rank posts that number with its snapshot.
_ROLL_CALL = Topic("roll call", tuple[int, bytes], int)


class RollCall:
    """Each rank calls `tick` from the run's thread."""

    def __init__(self, run: Run, output: Output, rank: ThisRank) -> None:
        self._run, self._output, self._rank = run, output, rank
        self._inbox = Inbox(output.folder, run.id, STACKS) if run.rank == 0 else None
        self._requests: deque[str] = deque()
        self._calls = self._answered = 0
        self._next_look, self._deadline = -math.inf, math.inf

    def tick(self) -> None:
        link, now = self._run.link, self._rank.running_seconds()
        if self._inbox and now >= self._next_look:
            self._next_look = now + self._output.heartbeat_seconds
            self._output.later(self._look_for_requests)
        if self._requests and self._deadline == math.inf:
            self._calls, self._deadline = (
                self._calls + 1,
                now + link.silent_after + link.round_seconds,
            )
            link.announce(_ROLL_CALL, self._calls)
        if (call := link.announced(_ROLL_CALL) or 0) != self._answered:
            self._answered = call
            snapshot = self._rank.snapshot(with_dump=False).packed() if call else b""
            link.post(_ROLL_CALL, (call, snapshot), urgent=bool(call))
        if self._deadline < math.inf:
            self._gather(is_late=now > self._deadline)

    def close(self) -> None:
        inbox, self._inbox = self._inbox, None
        if inbox:
            self._output.later(inbox.close)

    def _look_for_requests(self) -> None:
        if inbox := self._inbox:
            inbox.beat()
            self._requests += inbox.new_requests()

    def _gather(self, is_late: bool) -> None:
        link = self._run.link
        heard = {
            rank: own for rank, (call, own), _ in link.posts(_ROLL_CALL) if call == self._calls
        }
        if len(heard) < link.world_size and not is_late:
            return
        snapshots = {rank: Snapshot.unpack(packed) for rank, packed in heard.items()}
        snapshots |= {r: last.snapshot(r) for r, last, _ in link.posts(STALLS) if r not in heard}
        everyone = [
            snapshots.get(rank) or Snapshot(RankState(rank, "unwatched", note="not watched"))
            for rank in range(link.world_size)
        ]
        requests = [self._requests.popleft() for _ in range(len(self._requests))]
        self._output.later(partial(self._answer, requests, everyone))
        self._deadline = math.inf
        link.announce(_ROLL_CALL, 0)

    def _answer(self, requests: list[str], everyone: list[Snapshot]) -> None:
        no_verdict = StallVerdict("unknown", (), tuple(each.state for each in everyone))
        report = add_source(build_report(self._run.id, no_verdict, everyone))
        if inbox := self._inbox:
            for request in requests:
                inbox.answer(request, vars(report))
