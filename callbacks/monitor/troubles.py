"""The watches over hangs and deaths, which a run and the start-up before it have alike."""

from collections.abc import Callable, Sequence

from ...common.formatting import rank_list
from ...common.guard import shielded
from ...common.log import warn
from ...runtime.crashes.watch import CrashWatch
from ...runtime.progress.sink_worker import Sink
from ...runtime.run.output import Output
from ...runtime.run.run import Run
from ...runtime.stalls.desertion import ranks_left_waiting
from ...runtime.stalls.local_rank import ThisRank
from ...runtime.stalls.roll_call import RollCall
from ...runtime.stalls.watch import OnStall, StallWatch


class TroubleWatch:
    """Once it is made, none of its methods raises."""

    def __init__(self, run: Run, output: Output, rank: ThisRank, on_stall: OnStall | None) -> None:
        self._run, self._output, self._rank = run, output, rank
        self.stalls = StallWatch(run, output, rank, on_stall)
        self._roll_call: RollCall | None = None
        self._crashes: CrashWatch | None = None
        rank.recorder.captures.follow()

    def take_requests(self) -> None:
        self._roll_call = RollCall(self._run, self._output, self._rank)

    def watch_for_crashes(self, sinks: Sequence[Sink], stand_in: Callable[[], object]) -> None:
        with shielded("preparing for a crash"):
            self._crashes = CrashWatch(self._run, self._output, self._rank, sinks, stand_in)

    def tick(self) -> None:
        with shielded("watching for stalls"):
            self._rank.recorder.captures.follow()
            self.stalls.check()
        with shielded("watching for crashes"):
            if crashes := self._crashes:
                crashes.tick(self.stalls.is_stalling())
        with shielded("answering `stepwatch stacks`"):
            if roll_call := self._roll_call:
                roll_call.tick()

    def was_stopped_on_purpose(self) -> bool:
        """Ask before `close`, about a run that an exception has ended."""
        with shielded("naming the cause of a crash"):
            return self._crashes is not None and self._crashes.was_stopped_on_purpose()
        return False

    def close(self, failed: bool, is_terminated: Callable[[], bool] = bool) -> None:
        with shielded("stopping the watchdog"):
            self.stalls.close(failed)
            self._rank.recorder.captures.close()
        self.take_leave(failed, is_terminated)

    def take_leave(self, failed: bool = False, is_terminated: Callable[[], bool] = bool) -> None:
        """Also for a process that is about to end, whose end is then no crash."""
        crashes, roll_call, self._crashes, self._roll_call = (
            self._crashes,
            self._roll_call,
            None,
            None,
        )
        if roll_call:
            roll_call.close()
        with shielded("naming the cause of a crash"):
            if crashes:
                crashes.disarm()
            if crashes and failed:
                crashes.explain(is_terminated)

    def has_deserted(self, steps_done: int) -> bool:
        """For rank 0 after `close`, where its run has ended short of its plan."""
        with shielded("hearing from the other ranks"):
            if waiting := ranks_left_waiting(self._run.link, steps_done):
                warn(
                    f"rank 0 has left its loop after step {steps_done}, and a later step waits for "
                    f"it on {rank_list(waiting)}; so the run has not finished"
                )
                return True
        return False
