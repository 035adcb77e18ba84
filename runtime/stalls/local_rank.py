"""This process as one rank of the job: how long its phase has lasted, and what it does there."""

import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile

from ...analysis.hangs.lines import users_line
from ...analysis.hangs.snapshot import Snapshot
from ...formats.stall_report import START_UP, TRAINING_THREAD, Activity, Frame, RankState
from ..ranks.backend import Backend, Collectives
from ..steps.phases import DATA, is_regular
from ..steps.recorder import Recorder
from .examination import Examination
from .messages import Status
from .processes import Process, this_process
from .stacks import all_stacks, as_stack, metric_being_synced, training_frames, training_stack
from .timer import Limits, PhaseTimer, Reading
from .work import DEBUGGER, WorkWatch, is_in_debugger

_LEAST_LEAD_SECONDS = 5.0


class ThisRank:
    """Made on the training thread, or given its `process`. Then only the run's thread uses it."""

    def __init__(
        self,
        backend: Backend,
        host: str,
        recorder: Recorder,
        limits: Limits,
        process: Process | None = None,
    ) -> None:
        self.process = process or this_process()
        self._timer = PhaseTimer(recorder, limits)
        self.reading = self._timer.read()
        self._backend, self._host, self.recorder, self.limits = backend, host, recorder, limits
        self._neighbours: dict[Process, WorkWatch] = {}
        self._begin_stay()

    def _begin_stay(self) -> None:
        self.may_be_waiting = self._is_waiting = self._is_in_debugger = False
        self.times_out_in: float | None = None
        """The seconds left to the collective that this rank waits in, once they are few."""
        self._collectives: Collectives | None = None
        self._work: WorkWatch | None = None
        # All these count from the start of the stay.
        self._looked_after = self._waiting_from = self._worked_until = self._next_costly_look = 0.0

    def count_from_the_start(self) -> None:
        """For a watch that begins long after its phase."""
        self._timer.count_whole_stay()

    def running_seconds(self) -> float:
        """A clock that stands still while this process is stopped."""
        return self._timer.elapsed

    @property
    def work(self) -> str | None:
        """The work that this rank has shown lately, unless it waits."""
        if self._is_in_debugger:
            return DEBUGGER
        if self._work is None or self._is_waiting:
            return None
        return self._work.seen_within(self.limits.work_seconds)

    def look(self, neighbours: Sequence[Process] = ()) -> Status:
        """`neighbours` are ranks that cannot speak of their own work. Those on this host count."""
        before, self.reading = self.reading, self._timer.read()
        if self.reading.position != before.position:
            self._begin_stay()
        reading, limits = self.reading, self.limits
        if self._collectives or reading.seconds >= min(limits.look_seconds, reading.limit):
            self._look_closely(neighbours)
            reading = self.reading
        patience = reading.limit - reading.seconds
        if self._is_waiting:
            patience = limits.shortest - (reading.seconds - self._worked_until)
        watched = (self._neighbours[each] for each in neighbours if each in self._neighbours)
        theirs = next(
            filter(None, (each.seen_within(limits.work_seconds) for each in watched)), None
        )
        is_starting = reading.position.phase == START_UP
        blocked_after = limits.grace_seconds if is_starting else limits.stall_seconds
        return Status(
            host=self._host,
            process=self.process,
            phase=reading.position.phase,
            train_step=reading.position.step,
            since=reading.position.since,
            patience=patience,
            is_waiting=self._is_waiting,
            is_blocked=self._is_waiting and reading.seconds - self._waiting_from > blocked_after,
            is_lingering=reading.seconds > min(reading.limit / 4, limits.shortest),
            work=self.work
            or (theirs and f"on its host is a rank that does not answer, and {theirs}"),
        )

    def line(self) -> Frame | None:
        return users_line(training_stack(self.process.training_thread))

    def snapshot(self, with_dump: bool) -> Snapshot:
        reading, limits, thread = self.reading, self.limits, self.process.training_thread
        frames, examination = training_frames(thread), None
        seen = self._backend.glance(frames)
        # A section's own limit can be shorter than any other.
        has_stood = reading.seconds >= min(limits.notice_seconds, reading.limit)
        # Asking a device anything spoils a graph's capture, and the job with it.
        is_capturing = self.recorder.captures.open
        if with_dump and has_stood and not is_capturing:
            examination = Examination(self._backend, self.recorder, seen, frames, thread)
            seen = examination.seen
        stacks = all_stacks(thread)
        line = users_line(stacks[TRAINING_THREAD])
        worker = self._backend.awaited_loader_worker(frames)
        forked = self.process.forked_childs_stack(worker.pid) if worker else ()
        if worker and (own := tuple(dropwhile(lambda f: f.function != "_worker_loop", forked))):
            stacks[f"loader worker {worker.index}"], line = own, users_line(own) or line
        activity: Activity = "stuck"
        if not has_stood or self._is_in_debugger:
            activity = "moving"
        elif seen.waiting and not worker and (seen.blocks_host or not self.work):
            activity = "waiting"
        elif limits.shortest < reading.limit and reading.seconds < reading.limit:
            activity = "busy"
        note = metric_being_synced(frames) if activity == "waiting" else self.work
        state = self._state(activity, line, note)
        state = replace(
            state, seconds=round(reading.seconds, 2), collective=seen.last, worker=worker
        )
        snapshot = Snapshot(state, stacks, seen.certain or worker is not None)
        return examination.added_to(snapshot) if examination else snapshot

    def farewell(self, note: str) -> Snapshot:
        stack = training_stack(self.process.training_thread)
        if self.reading.position.phase == START_UP:  # It has gone on, into a run of its own.
            return Snapshot(self._state("unwatched", None, "got past start-up"))
        return Snapshot(self._state("left", users_line(stack), note), {TRAINING_THREAD: stack})

    def _state(self, activity: Activity, line: Frame | None, note: str | None) -> RankState:
        (phase, _, step), rank, pid = self.reading.position, self._backend.rank, self.process.pid
        return RankState(rank, activity, self._host, pid, phase, step, line=line, note=note)

    def _look_closely(self, neighbours: Sequence[Process]) -> None:
        reading, limits, thread = self.reading, self.limits, self.process.training_thread
        frames = training_frames(thread)
        seen, stack = self._backend.glance(frames), as_stack(frames)
        self._is_in_debugger = is_in_debugger(stack)
        if self._is_in_debugger:
            reading = self._hold_at(limits.look_seconds)
        elif self._collectives is not None and seen.last != self._collectives.last:
            # A long wait that has ended was another rank's time, and must not use up our limit.
            was_long = reading.seconds - self._waiting_from > limits.notice_seconds
            if self._is_waiting and was_long and reading.position.phase != START_UP:
                reading = self._hold_at(self._waiting_from)
            self._waiting_from = min(self._looked_after, reading.seconds)
        self._collectives, self._looked_after = seen, reading.seconds
        # A rare phase gets one early look, so that its line can say how much it has written.
        is_first = self._work is None and not is_regular(reading.position.phase)
        is_long = reading.seconds > min(reading.slow_after, reading.limit) / 2
        is_long |= seen.waiting and not seen.blocks_host and reading.seconds > limits.shortest / 2
        if is_first or (is_long and reading.seconds >= self._next_costly_look):
            self._next_costly_look = reading.seconds + limits.look_seconds / 2
            self._work = self._work or self._watch(self.process)
            ours = [each.native_id for each in threading.enumerate() if "stepwatch-" in each.name]
            self._work.look(stack, [*ours, threading.get_native_id()])
            here = [each for each in neighbours if each.state() in ("alive", "stopped")]
            self._neighbours = {
                each: self._neighbours.get(each) or self._watch(each) for each in here
            }
            for watch in self._neighbours.values():
                watch.look(())
        is_at_work = self._work is not None and self._work.seen_within(limits.shortest)
        if is_at_work and limits.work_is_progress and reading.position.phase != START_UP:
            reading = self._hold_at(limits.look_seconds)
            self._next_costly_look = limits.shortest
        self._is_waiting = seen.waiting and (seen.blocks_host or not is_at_work)
        is_unseen = not seen.certain and not reading.position.phase.startswith(DATA)
        self.may_be_waiting = self._is_waiting or is_unseen
        if not self._is_waiting and reading.limit > limits.shortest:
            self._worked_until = min(reading.seconds, reading.limit - limits.shortest)
        self.times_out_in = None
        if self._is_waiting and seen.timeout:
            left = seen.timeout - (reading.seconds - self._waiting_from)
            if left < max(seen.timeout / 10, min(_LEAST_LEAD_SECONDS, seen.timeout / 2)):
                self.times_out_in = left

    def _hold_at(self, seconds: float) -> Reading:
        self._timer.hold_at(seconds)
        self.reading, self._next_costly_look = replace(self.reading, seconds=seconds), 0.0
        return self.reading

    def _watch(self, process: Process) -> WorkWatch:
        began = time.time() - self.reading.seconds
        return WorkWatch(process.pid, process.native_thread, began, self.recorder.clock)
