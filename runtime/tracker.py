"""Makes progress and an ETA of a recorder's marks. It has no thread and does no I/O."""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import NamedTuple

from . import phases
from .course import Course, Outlook
from .eta import Costs, Round
from .forks import fork_safe
from .ledger import Event, Ledger
from .plan import Place, Plan
from .progress import Alert, Progress, State
from .recorder import Recorder, Span, Step
from .rolling import RollingMean

_SHORT_OF_THE_END = 99.9
_BETWEEN_EPOCHS = (phases.EPOCH_END, phases.LOADER_RELOAD, phases.EPOCH_START, phases.FIRST_FETCH)


class Reading(NamedTuple):
    """All that a monitor shows of a run at one moment."""

    progress: Progress
    average_step: float | None = None
    average_epoch: float | None = None


class Tracker:
    """Any thread may call it. The lock is held for arithmetic only."""

    def __init__(
        self,
        recorder: Recorder,
        stage: str,
        run_id: str,
        step_history: int,
        epoch_history: int,
        steps_before: int = 0,
    ) -> None:
        self.trains = stage == "fit"
        self.course = Course(self.trains, steps_before)
        self.ledger = Ledger(step_history, time.time() - recorder.clock())
        self.evaluated: deque[tuple[int, float]] = deque()
        """The training thread appends (batches, time) as evaluation batches end."""
        self.disturbed = False
        self._recorder = recorder
        self._stage, self._run_id = stage, run_id
        self._lock = fork_safe(threading.RLock())
        self._step_history = step_history
        self._costs = Costs(step_history, epoch_history)
        self._average_step = RollingMean(step_history)
        self._average_epoch = RollingMean(epoch_history)
        self._started = self._planned_at = self._epoch_started = recorder.position().since
        self._round_ended: float | None = None
        self._last_batch: tuple[float, float] | None = None  # its end, and its seconds
        self._epoch_turns: dict[int, list[float]] = {}  # by step: the gap, and its first fetch
        self._unreported: list[Step] = []
        self._highest_percent = 0.0
        if not self.trains:
            self._costs.round = Round(self._started, step_history)

    @property
    def train_step(self) -> int:
        return self._recorder.steps_done

    @property
    def batches_seen(self) -> int:
        """Batches of the run's own stage, since it began or was resumed."""
        with self._lock:
            self._catch_up()
            course = self.course
            return self.train_step - course.start.step if self.trains else course.round_steps or 0

    def set_plan(self, plan: Plan, start: Place | None = None) -> None:
        with self._lock:
            self._planned_at = self._recorder.clock()
            self.course.set_plan(plan, start)
            if start is not None:
                self._recorder.resume_from(start.step)

    def begin_epoch(self, epoch: int, epoch_step: int) -> None:
        with self._lock:
            step = self.train_step
            self.course.begin_epoch(Place(step, epoch, epoch_step))
            self._epoch_started = self._recorder.clock()
            if step > self.course.start.step:
                self._epoch_turns.setdefault(step, [0.0, 0.0])

    def end_epoch(self, whole: bool) -> None:
        with self._lock:
            self._catch_up()
            if self.course.end_epoch(self.train_step, whole):
                self._average_epoch.extend([self._recorder.clock() - self._epoch_started])

    def begin_round(self, started: float, sanity: bool) -> None:
        with self._lock:
            self._catch_up()
            self._costs.round = Round(started, self._step_history)
            if not sanity:
                self.course.begin_round()

    def end_round(self) -> None:
        with self._lock:
            self._catch_up()
            timing, self._costs.round = self._costs.round, None
            was_sanity, now = self.course.round_steps is None, self._recorder.clock()
            self.course.end_round(self.train_step)
            if timing is None or not timing.batches:
                return
            if was_sanity:
                self._costs.sanity_batch_seconds = timing.batch_seconds
                return
            self._costs.validation_seconds, self._round_ended = timing.typical_seconds(now), now
            seconds = now - timing.started
            self.ledger.add_event("validation", now, train_step=self.train_step, seconds=seconds)

    def take_news(self, final: bool = False) -> tuple[list[Step], list[Event]]:
        """The steps and events since the last call."""
        with self._lock:
            self._catch_up(final)
            if final:
                self.ledger.end_stretch()
            steps, events = self._unreported, self.ledger.events
            self._unreported, self.ledger.events = [], []
            return steps, events

    def phase_seconds(self) -> dict[str, float]:
        with self._lock:
            self._catch_up()
            return self.ledger.recent_phase_seconds()

    def read(self, state: State = "running", alerts: tuple[Alert, ...] = ()) -> Reading:
        with self._lock:
            phase_seconds, now = self.phase_seconds(), self._recorder.clock()
            costs, last = self._costs, self._last_batch
            outlook = self.course.outlook(self.train_step, costs.step_seconds)
            if state == "finished":
                outlook = self._at_the_end(outlook)
                state = state if outlook.step == outlook.steps else "running"
            percent, eta = self._percent_and_eta(outlook, now)
            if state in ("finished", "failed"):
                percent, eta = (100.0, 0.0) if state == "finished" else (percent, None)
            pace = costs.round.batch_seconds if costs.round and not self.trains else None
            epoch = self.course.epoch + 1 if self.trains and self.course.plan else 0
            progress = Progress(
                percent=percent,
                eta_seconds=eta,
                train_step=outlook.train_step,
                train_steps=outlook.train_steps,
                epoch=min(epoch, outlook.epochs or epoch),
                epochs=outlook.epochs,
                step=outlook.step,
                steps=outlook.steps,
                phase=self._recorder.position().phase,
                state=state,
                stage=self._stage,
                run_id=self._run_id,
                elapsed_seconds=now - self._started,
                step_seconds=costs.step_seconds if self.trains else pace,
                last_step_seconds=last and last[1],
                last_step_time=last and last[0] + self.ledger.wall_offset,
                phase_seconds=phase_seconds,
                alerts=alerts,
            )
            return Reading(progress, self._average_step.mean, self._average_epoch.mean)

    def _at_the_end(self, outlook: Outlook) -> Outlook:
        """What has run is the whole, except for a test that is planned to follow."""
        plan = self.course.plan
        if not self.trains or plan is None:
            return outlook._replace(steps=outlook.step)
        steps, epochs = outlook.step + (plan.test_steps or 0), self.course.epoch + 1
        return Outlook(
            outlook.step,
            steps,
            outlook.train_step,
            outlook.train_step,
            min(epochs, plan.epochs or epochs),
        )

    def _percent_and_eta(self, outlook: Outlook, now: float) -> tuple[float | None, float | None]:
        shares, etas = [], []
        if outlook.steps is not None:
            shares.append(outlook.step / max(outlook.steps, 1))
        elif outlook.train_steps:  # Validation's length is still unknown.
            shares.append(outlook.train_step / outlook.train_steps)
        if (eta := self._costs.seconds_left(outlook, self.ledger.recent)) is not None:
            etas.append(eta)
        plan = self.course.plan
        if plan is not None and plan.max_seconds is not None:
            left = max(plan.max_seconds - (now - self._planned_at), 0.0)
            limit = plan.max_seconds + plan.spent_seconds
            shares.append(1 - left / limit if limit > 0 else 1.0)
            if etas or not outlook.train_steps:
                etas.append(left)
        if not shares:
            return None, None
        percent = min(100 * max(shares), _SHORT_OF_THE_END)
        self._highest_percent = max(self._highest_percent, percent)
        return self._highest_percent, min(etas, default=None)

    def _catch_up(self, final: bool = False) -> None:
        steps, spans = self._recorder.drain(final)
        for span in spans:
            self._add_span(span)
        if steps:
            self._unreported += steps
            self._add_steps(steps)
        timing = self._costs.round
        for _ in range(len(self.evaluated)):
            batches, ended = self.evaluated.popleft()
            if timing is None:
                continue
            seconds = timing.add(batches, ended)
            if self.course.round_steps is not None:
                self.course.round_steps += batches
                self._average_step.extend([seconds] * min(batches, self._step_history))
                self._last_batch = ended, seconds

    def _add_span(self, span: Span) -> None:
        ended = span.started + span.seconds
        if span.phase in _BETWEEN_EPOCHS and span.step > self.course.start.step:
            is_fetch = span.phase == phases.FIRST_FETCH
            self._epoch_turns.setdefault(span.step, [0.0, 0.0])[is_fetch] += span.seconds
            if is_fetch:
                return  # It is counted with the step that it feeds.
        elif span.phase == phases.CHECKPOINT:
            self.course.checkpoints += 1
            self._costs.add_checkpoint(span.step, span.seconds, self.course.start.step)
            self.ledger.add_event("checkpoint", ended, train_step=span.step, seconds=span.seconds)
        elif span.phase == phases.VALIDATION_END and self._round_ended is not None:
            after_our_hook = max(ended - self._round_ended, 0.0)
            self._costs.validation_seconds = (
                self._costs.validation_seconds or 0.0
            ) + after_our_hook
            self._round_ended = None
        elif span.is_section and span.phase not in (phases.PROFILER, phases.REPLAY):
            self._costs.add_section(span.step, span.seconds)
        self.ledger.add_span(span)

    def _add_steps(self, steps: list[Step]) -> None:
        begin = 0
        for index, step in enumerate(steps if self._epoch_turns else ()):
            if turn := self._epoch_turns.pop(step.number - step.batches, None):
                gap, fetch = turn
                parts = (step.phases[0] + fetch, *step.phases[1:])
                steps[index] = step._replace(seconds=step.seconds + fetch, phases=parts)
                self._costs.add_steps(steps[begin:index], self.disturbed)
                self._costs.add_epoch_turn(gap, steps[index])
                begin = index + 1
        self._costs.add_steps(steps[begin:], self.disturbed)
        self.ledger.add_steps(steps)
        for step in steps[-self._step_history :]:
            each = step.seconds / step.batches
            self._average_step.extend([each] * min(step.batches, self._step_history))
        self._last_batch = steps[-1].ended, steps[-1].seconds / steps[-1].batches
