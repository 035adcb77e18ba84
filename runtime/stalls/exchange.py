"""One rank's talk with the others. Every store call is on this thread, since any can block."""

from __future__ import annotations

import hashlib
import threading
import time
from collections.abc import Callable
from typing import Protocol

from ...common.guard import shielded
from ...common.ticker import Ticker
from ..ranks.store import Store
from .board import Board, Counters
from .processes import Process
from .snapshot import Snapshot, without_answer
from .verdict import is_deadlock, judge

ANSWER_SECONDS = 1.5
"""Beyond one poll, how long a rank may take to answer before it counts as silent."""

STORE_SECONDS = 2.0
"""A store that is silent for this long in a stall counts as gone."""

_LARGE_JOB = 256
_THAW_SECONDS = 3.0
_GLANCE_SECONDS = 0.05
_STILL_ARRIVING_SECONDS = 0.5
_RETRY_SECONDS = 5.0
_LEAVE_SECONDS = 3.0


class LocalRank(Protocol):
    """The rank that an Exchange speaks for. Its methods are called on the exchange's thread."""

    def is_overdue(self) -> bool: ...
    def is_busy(self) -> bool: ...
    def is_working(self) -> bool: ...
    def status(self) -> Snapshot: ...
    def is_blocked(self) -> bool: ...
    def work_seen(self) -> str | None: ...
    def snapshot(self, with_dump: bool = True) -> Snapshot: ...


class Exchange:
    """A stalled rank opens an inquiry, all answer it, and one of them gives the verdict.

    That one is rank 0 if it can be, since its log and its disk are the ones that people read.
    """

    def __init__(
        self,
        local: LocalRank,
        connect: Callable[[], Store | None],
        announce: Callable[[list[Snapshot], str], None],
        *,
        rank: int,
        world_size: int,
        poll_seconds: float,
        hosts_store: bool,
    ) -> None:
        self.heard = Counters()
        self.heard_at = time.monotonic()
        self.others_pulse = 0
        self.answered_since: float | None = None
        """The stay in a phase from which this rank last answered an inquiry."""
        self.first_rank: Snapshot | None = None
        """Rank 0 as last heard, kept for when its store has gone."""
        self.deaf: list[Process] = []
        self.all_ready_to_exit = threading.Event()
        self._local, self._connect, self._announce = local, connect, announce
        self._rank, self._world_size, self._hosts_store = rank, world_size, hosts_store
        self.poll_seconds = poll_seconds * (2 if world_size > _LARGE_JOB else 1)
        self._board: Board | None = None
        self._retry_at: float | None = None
        self._retry_seconds = _RETRY_SECONDS
        self._own_pulses = self._answered = 0
        self._thawed_at = 0.0
        self._answered_in_stall = False
        self._abort_order: tuple[int, list[Process]] | None = None
        self._ready_to_exit = False
        self._polled: list[threading.Event] = []
        self._ticker = Ticker("stall-exchange", self.poll_seconds, self.poll, finish=self._leave)

    @property
    def is_deadlocked(self) -> bool:
        return 0 < self.heard.deadlock == self._answered

    def start(self) -> None:
        self._ticker.start()
        self._ticker.wake()

    def hurry(self, wait_seconds: float = 0.0) -> None:
        """Poll now, and wait at most this long for the others to have been told."""
        polled = threading.Event()
        if wait_seconds and self._retry_at is None:
            self._polled.append(polled)
            self._ticker.wake()
            polled.wait(wait_seconds)
        else:
            self._ticker.wake()

    def order_abort(self, listeners: int, deaf: list[Process]) -> None:
        self._abort_order = (listeners, deaf)
        self.hurry()

    def prepare_to_exit(self) -> None:
        """`all_ready_to_exit` is set once every rank that heard the abort has called this."""
        self._ready_to_exit = True
        self._ticker.seconds = min(self.poll_seconds, 0.2)
        self.hurry()

    def close(self) -> None:
        self._ticker.stop(_LEAVE_SECONDS)

    def poll(self) -> None:
        """One round of talk, which the thread has every `poll_seconds`."""
        waiting, self._polled = self._polled, []
        if self._retry_at is None or time.monotonic() >= self._retry_at:
            # After a failure the connection may be out of step, so a later poll makes a new one.
            broken = self._retry_at is not None
            self._retry_at = None
            with shielded("reaching the other ranks"):
                try:
                    self._talk(self._connected(anew=broken))
                except RuntimeError:
                    self._retry_at = time.monotonic() + self._retry_seconds
                    self._retry_seconds *= 2
                    raise
        for polled in waiting:
            polled.set()

    def _connected(self, anew: bool) -> Board:
        if self._board is None or anew:
            store = self._connect()
            if store is None:
                raise RuntimeError("the run has no store")
            self._board = self._board or Board(store, self._rank)
            self._board.reconnect(store)
            self._board.join()
        return self._board

    def _talk(self, board: Board) -> None:
        overdue = self._local.is_overdue()
        if self.heard.host_left and not overdue and not self.heard.stalled:
            return  # Torch prints a page of errors for any call to a store that has gone.
        self._tell(board, overdue)
        self._listen(board)
        if self.heard.abort:
            self._follow_abort(board)
        elif self.heard.inquiry > self._answered:
            self._answer(board, self.heard.inquiry, opened=False)
        elif (overdue or self.heard.blocked == self._world_size) and self._may_ask():
            inquiry = self._answered + 1
            if board.is_first(f"opener/{inquiry}"):
                board.count("inquiry", 1)
                self._answer(board, inquiry, opened=True)
        board.count_me("listeners", not self.heard.host_left)

    def _may_ask(self) -> bool:
        """Once per stall. A store's host that was frozen, and so is named, gets time to move on."""
        is_new = self._local.status().since != self.answered_since
        is_new |= self._local.is_overdue() and not (self._answered_in_stall or self.is_deadlocked)
        return is_new and self.heard_at >= self._thawed_at

    def _tell(self, board: Board, overdue: bool) -> None:
        board.post_status(self._local.status())
        board.count_me("members", True)
        board.count_me("listeners", not self.heard.host_left)
        board.count_me("stalled", overdue)
        board.count_me("busy", self._local.is_busy())
        board.count_me("blocked", self._local.is_blocked())
        board.count_me("working", self._local.work_seen() is not None)
        if self._local.is_working():
            board.count("pulse", 1)
            self._own_pulses += 1
        if self._abort_order:
            order, self._abort_order = self._abort_order, None
            board.order_abort(*order)

    def _listen(self, board: Board) -> None:
        heard = board.read()
        if self.first_rank is None or heard.host_left != self.heard.host_left:
            self.first_rank = board.statuses([0]).get(0, without_answer(0, None))
        elif self.first_rank.process is None and self._rank == self._world_size - 1:
            self.first_rank = board.statuses([0]).get(0, self.first_rank)
        if heard.abort and not self.heard.abort:
            self.deaf = board.deaf_processes()
        now = time.monotonic()
        if now - self.heard_at > STORE_SECONDS and not self.heard.host_left:
            self._thawed_at = now + _THAW_SECONDS
        self.heard, self.heard_at = heard, now
        self.others_pulse = heard.pulse - self._own_pulses

    def _follow_abort(self, board: Board) -> None:
        board.count_me("ready", self._ready_to_exit)
        if self._ready_to_exit and board.count("ready") >= self.heard.abort:
            self.all_ready_to_exit.set()

    def _answer(self, board: Board, inquiry: int, opened: bool) -> None:
        self.answered_since = self._local.status().since
        judging = self._rank == 0 and board.is_first(f"judge/{inquiry}")
        if self._answered:
            board.forget_answer(self._answered)
        self._answered = inquiry
        self._answered_in_stall = self.heard.stalled > 0
        board.answer(inquiry, self._local.snapshot(with_dump=False))
        board.answer(inquiry, self._local.snapshot(), is_final=True)
        if not (judging or opened):
            return
        self._await_answers(board, inquiry)
        if not self._ticker.stopped and (judging or board.is_first(f"judge/{inquiry}")):
            snapshots = self._gather(board, inquiry)
            is_proven = is_deadlock(judge(snapshots))
            if is_proven:
                board.count("deadlock", inquiry - board.count("deadlock"))
            if is_proven or (self._answered_in_stall and self._is_news(board, snapshots)):
                self._announce(snapshots, str(inquiry))

    def _await_answers(self, board: Board, inquiry: int) -> None:
        """Counts its own glances, so that stopping the whole job makes no rank look silent."""
        patience, answers = self.poll_seconds + ANSWER_SECONDS, 0
        while patience > 0 and not self._ticker.stopped:
            began = time.monotonic()
            before, answers = answers, board.count(f"answers/{inquiry}")
            if answers >= board.count("members"):
                return
            if answers > before:
                patience = max(patience, _STILL_ARRIVING_SECONDS)
            time.sleep(_GLANCE_SECONDS)
            self.heard_at = time.monotonic()
            patience -= min(self.heard_at - began, _STILL_ARRIVING_SECONDS)

    def _gather(self, board: Board, inquiry: int) -> list[Snapshot]:
        ranks = range(self._world_size)
        answers = board.answers(inquiry, ranks)
        statuses = board.statuses([rank for rank in ranks if rank not in answers])
        return [answers.get(rank) or without_answer(rank, statuses.get(rank)) for rank in ranks]

    def _is_news(self, board: Board, snapshots: list[Snapshot]) -> bool:
        """False for a stall that ended before it was seen, or whose culprits were named before."""
        suspects = [
            (each.state.rank, each.since)
            for each in snapshots
            if each.state.activity in ("stuck", "silent")
        ]
        if suspects:
            return board.is_first(f"named/{hashlib.sha256(repr(suspects).encode()).hexdigest()}")
        if any(each.state.activity in ("moving", "left") for each in snapshots):
            time.sleep(self.poll_seconds)  # Ranks that have just been freed need a poll to say so.
            board.count_me("stalled", self._local.is_overdue())
            return board.count("stalled") > 0
        return True

    def _leave(self) -> None:
        board = self._board
        if board is None or self._retry_at is not None or self.heard.host_left:
            return
        board.post_status(self._local.status())
        for name in ("stalled", "busy", "blocked", "working", "members", "listeners"):
            board.count_me(name, False)
        if self._hosts_store:
            board.count("host_left", 1)
            deadline = time.monotonic() + self.poll_seconds + ANSWER_SECONDS
            while board.count("listeners") > 0 and time.monotonic() < deadline:
                time.sleep(0.01)
