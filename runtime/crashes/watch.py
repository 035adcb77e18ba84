"""A rank's part in naming the first to die: its own exception, and the news of another's death."""

import os
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import ClassVar

import msgspec

from ...common.polling import comes_true
from ...common.worker import Worker
from ...formats.stall_report import START_UP
from ..progress.sink_worker import Sink
from ..ranks.link import Topic
from ..run.output import Output
from ..run.run import Run
from ..stalls.local_rank import ThisRank
from ..stalls.messages import STALLS, StallState
from ..steps.phases import STEP_PHASES
from .black_box import IS_STALLED, PAUSED_AFTER, STEPS_DONE, BlackBox
from .coroner import Papers
from .crash import Crash, CrashNotice
from .exceptions import describe, exception_of, follows_from_another_rank, is_deliberate

CRASHES = Topic("crashes", Crash, int)
_HEIR = 1  # It tells the sinks if rank 0 could not.
_ANSWER_SECONDS = 1.0
_GATHERING_SECONDS = 0.3
_FOLLOWERS_SECONDS = 4.0
_LAST_LOOK_SECONDS = 0.7
_LOOK_SECONDS = 2.0


class CrashWatch:
    """`stand_in` is called on one survivor, before its finding, if rank 0 has died suddenly."""

    _last_reported: ClassVar[tuple[int, str] | None] = None

    def __init__(
        self,
        run: Run,
        output: Output,
        rank: ThisRank,
        sinks: Sequence[Sink],
        stand_in: Callable[[], object],
    ) -> None:
        self._run, self._output, self._stand_in = run, output, stand_in
        self._recorder, self._thread = rank.recorder, rank.process.training_thread
        self._earlier = exception_of(self._thread), getattr(sys, "last_value", None)
        folder = output.folder
        self._notice = CrashNotice.of_run(run.id, folder.root if folder.is_local else None)
        self._noticed: Crash | None = None
        self._is_known = self._was_stalling = False
        self._next_look, self._readings = 0.0, run.link.readings
        self._box = BlackBox() if sys.platform == "linux" else None
        if self._box:
            self._recorder.steps_ended = self._box.cells[STEPS_DONE:]
            papers = Papers(
                run_id=run.id,
                rank=run.rank,
                world_size=run.world_size,
                host=run.host,
                training_thread=self._thread,
                folder=folder.address(""),
                notice=self._notice.path,
                sinks=_for_the_helper(sinks) if run.world_size == 1 else "",
                secrets={k: v for k, v in os.environ.items() if k.startswith("STEPWATCH_")},
            )
            files = self._box.shared.fileno(), self._box.last_stacks
            if not run.helper.tell("coroner", *files, run=run.id, papers=papers):
                self.disarm()

    def tick(self, is_stalling: bool) -> None:
        position, now, run = self._recorder.position(), self._recorder.clock(), self._run
        self._was_stalling = is_stalling
        if box := self._box:
            box.cells[PAUSED_AFTER] = -1 if position.phase in STEP_PHASES else position.step
            box.cells[IS_STALLED] = is_stalling
        if self._is_known or run.world_size == 1:
            return
        # Under NCCL a peer's death raises nothing here, and this rank just stands still.
        if run.rank <= _HEIR and now > max(self._next_look, position.since + _LOOK_SECONDS):
            self._next_look = now + _LOOK_SECONDS
            self._output.later(self._read_notice)
        if crash := self._noticed or self._posted():
            self._take_over(crash)

    def was_stopped_on_purpose(self) -> bool:
        """Whether the run ends by an exception such as a sweep's for pruning a trial."""
        return (error := self._error()) is not None and is_deliberate(error)

    def explain(self, is_terminated: Callable[[], bool]) -> None:
        """Call as a run ends badly, before it is concluded. It waits a few seconds at most."""
        run, error = self._run, self._error()
        if error is None or is_terminated() or is_deliberate(error):
            error = None
        if self._is_known:
            return
        if error is not None and not (run.world_size > 1 and follows_from_another_rank(error)):
            self._report_own(error)
        elif run.world_size > 1 and (error is not None or is_terminated()):
            is_asked = run.rank <= _HEIR and error is not None
            # A launcher's SIGTERM leaves too little time for the long wait.
            comes_true(lambda: is_terminated() or self._has_news(), _FOLLOWERS_SECONDS * is_asked)
            comes_true(self._has_news, _LAST_LOOK_SECONDS * (is_terminated() or not is_asked))
            if self._noticed:
                self._take_over(self._noticed)
            elif is_asked and run.rank == 0 and (crash := self._silent_host()):
                self._report(crash, aloud=True)

    def disarm(self) -> None:
        """The helper process no longer speaks for this rank."""
        self._run.helper.tell("coroner", run=self._run.id, papers=None)
        box, self._box = self._box, None
        if box:
            box.close()

    def _error(self) -> BaseException | None:
        error = exception_of(self._thread)
        return None if any(error is each for each in self._earlier) else error

    def _report_own(self, error: BaseException) -> None:
        run, (phase, _, step) = self._run, self._recorder.position()
        step += self._recorder.unfinished_seconds > 0 and phase not in STEP_PHASES
        crash = Crash(
            ranks=(run.rank,),
            host=run.host,
            place=f"in {START_UP}" if phase == START_UP else f"at step {step}",
            train_step=step,
            cause=describe(error),
            advice=f"The whole traceback is in rank {run.rank}'s own log.",
        )
        # The same exception also ends the runs around a nested one.
        is_news = self._last_reported != (id(error), crash.cause)
        CrashWatch._last_reported = id(error), crash.cause
        if run.world_size > 1:
            is_first = self._claim_in_the_folder(crash)
            with suppress(TimeoutError, RuntimeError):
                seconds = _ANSWER_SECONDS + _GATHERING_SECONDS
                crash = Worker("link").call(
                    lambda: self._claim_in_the_store(crash, is_first), seconds
                )
            if not (is_first and crash.ranks == (run.rank,)):
                comes_true(self._has_news, _ANSWER_SECONDS * (run.rank == 0))
                self._take_over(self._noticed or crash)
                return
            run.link.post(CRASHES, crash, urgent=True)
        self._report(crash, aloud=is_news)

    def _claim_in_the_folder(self, crash: Crash) -> bool:
        with suppress(TimeoutError):
            writer = self._output.folder.writer
            return writer.call(lambda: self._notice.claim(crash), _ANSWER_SECONDS)
        return True

    def _claim_in_the_store(self, crash: Crash, is_first_here: bool) -> Crash:
        """Return the first. Ranks that fail together, as by one bug, have a moment to say so."""
        run = self._run
        if not (run.link.has_store and run.backend.store_is_listening()):
            return crash
        if (shared := run.backend.shared_store()) is None:
            return crash
        store, own = shared.under(run.id), msgspec.json.encode(crash)
        store.append("failed", b"%d " % run.rank)
        if not is_first_here:
            return crash
        if (first := store.swap("crash", b"", own)) != own:
            return msgspec.json.decode(first, type=Crash)
        time.sleep(_GATHERING_SECONDS)
        failed = set(map(int, (store.get("failed") or b"").split()))
        return msgspec.structs.replace(crash, also_failed=tuple(sorted(failed - {run.rank})))

    def _read_notice(self) -> None:
        self._noticed = self._noticed or self._notice.read()

    def _has_news(self) -> bool:
        self._noticed = self._posted() or self._noticed
        with suppress(TimeoutError):
            self._output.folder.writer.call(self._read_notice, _LAST_LOOK_SECONDS)
        return self._noticed is not None

    def _posted(self) -> Crash | None:
        link = self._run.link
        if not link.is_leading or link.readings == self._readings:
            return None
        self._readings = link.readings
        return next((crash for _, crash, _ in link.posts(CRASHES)), None)

    def _take_over(self, crash: Crash) -> None:
        """Its line is in the log already. Rank 0 may be on a host that has not seen the notice."""
        run = self._run
        if run.rank == _HEIR and crash.ranks == (0,) and crash.is_sudden:
            self._stand_in()
        elif run.rank != 0:
            self._is_known = True
            if crash.is_sudden:
                run.link.post(CRASHES, crash, urgent=True)
                run.link.flush(_GATHERING_SECONDS)
            return
        self._report(crash, aloud=False)

    def _silent_host(self) -> Crash | None:
        """A host that has lost its power leaves no notice."""
        link = self._run.link
        silent = {
            rank: status
            for rank, status, age in link.posts(STALLS)
            if age > link.silent_after and status.state is not StallState.LEFT
        }
        # After a stall, the error is a timeout, and the verdict has named the rank already.
        if link.is_sparing or self._was_stalling or len({s.host for s in silent.values()}) != 1:
            return None
        last = silent[min(silent)]
        return Crash(
            ranks=tuple(sorted(silent)),
            host=last.host,
            place=f"near step {last.train_step}",
            train_step=last.train_step,
            cause="stopped answering, and its connections broke",
            advice="Look at that host's own log, and at whether it is still up.",
        )

    def _report(self, crash: Crash, aloud: bool) -> None:
        if not self._is_known:
            self._is_known = True
            self._run.report(crash.as_finding(self._run.world_size), self._output, aloud)


def _for_the_helper(sinks: Sequence[Sink]) -> str:
    """Our own sinks that need nothing of the dead process. The user's code is not run there."""
    ours = (sink for sink in sinks if type(sink).__module__.startswith("stepwatch."))
    found = [sink for sink in ours if not getattr(sink, "needs_its_process", False)]
    return pickle.dumps(found).hex() if found else ""
