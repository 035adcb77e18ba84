"""Makes progress and an ETA of a recorder's marks. It has no thread and does no I/O."""

import threading
import time
from collections import deque
from typing import NamedTuple

from ...common.forks import fork_safe
from ...formats.events import Event
from ...formats.progress import Alert, Goodput, Progress, State
from ..run.finding import Finding
from ..steps import phases
from ..steps.phase_totals import PhaseTotals
from ..steps.recorder import Recorder, Span, Step
from .attempt_time import AttemptTime
from .eta import EtaModel, Round
from .plan import LoopPosition, Plan
from .plan_tracker import PlanTracker, RemainingWork
from .rolling import mean
from .work_meter import Rates, WorkMeter

_SHORT_OF_THE_END = 99.9
_BETWEEN_EPOCHS = (phases.EPOCH_END, phases.LOADER_RELOAD, phases.EPOCH_START, phases.FIRST_FETCH)


class Readings(NamedTuple):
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
        self.plans = PlanTracker(self.trains, steps_before)
        self.phase_totals = PhaseTotals(step_history, time.time() - recorder.clock())
        self.evaluated: deque[tuple[int, float]] = deque()
        """The training thread appends (batches, time) as evaluation batches end."""
        self.disturbed = False
        self.pauses: deque[Span] = deque(maxlen=1024)
        """Sections, checkpoints and turns of an epoch, until the watch on the pace takes them."""
        self.attempt_time = AttemptTime(self.phase_totals.warm_up)
        self.goodput: Goodput | None = None
        self.work = WorkMeter(recorder.clock, step_history)
        self.ranks_with_tokens = 1.0
        self.replicas: int | None = None
        """The ranks that take different samples, where that is known."""
        self.mean_rank = Rates()
        """The mean rank's rates as multiples of this one's, once the others have been heard."""
        self._recorder = recorder
        self._stage, self._run_id = stage, run_id
        self._lock = fork_safe(threading.RLock())
        self._step_history = step_history
        self._eta = EtaModel(step_history, epoch_history)
        self._step_seconds: deque[float] = deque(maxlen=step_history)
        self._epoch_seconds: deque[float] = deque(maxlen=epoch_history)
        self._started = self._planned_at = self._epoch_started = recorder.position().since
        self._round_ended: float | None = None
        self._last_batch: tuple[float, float] | None = None  # its end, and its seconds
        self._epoch_turns: dict[int, list[float]] = {}  # by step: the gap, and its first fetch
        self._unreported: list[Step] = []
        self._highest_percent = 0.0
        if not self.trains:
            self._eta.round = Round(self._started, step_history)

    @property
    def train_step(self) -> int:
        return self._recorder.steps_done

    @property
    def batches_seen(self) -> int:
        """Batches of the run's own stage, since it began or was resumed."""
        with self._lock:
            self._catch_up()
            plans = self.plans
            return self.train_step - plans.start.step if self.trains else plans.round_steps or 0

    def set_plan(self, plan: Plan) -> None:
        with self._lock:
            self._planned_at = self._recorder.clock()
            self.plans.set_plan(plan)

    def begin_training(self, start: LoopPosition) -> None:
        with self._lock:
            self.plans.begin_training(start)
            self._recorder.resume_from(start.step)

    def begin_epoch(self, epoch: int, epoch_step: int) -> None:
        with self._lock:
            step = self.train_step
            self.plans.begin_epoch(LoopPosition(step, epoch, epoch_step))
            self._epoch_started = self._recorder.clock()
            if step > self.plans.start.step:
                self._epoch_turns.setdefault(step, [0.0, 0.0])

    def end_epoch(self, whole: bool) -> None:
        with self._lock:
            self._catch_up()
            if self.plans.end_epoch(self.train_step, whole):
                self._epoch_seconds.append(self._recorder.clock() - self._epoch_started)

    def begin_round(self, started: float, sanity: bool) -> None:
        with self._lock:
            self._catch_up()
            self._eta.round = Round(started, self._step_history)
            if not sanity:
                self.plans.begin_round()

    def end_round(self) -> None:
        with self._lock:
            self._catch_up()
            timing, self._eta.round = self._eta.round, None
            was_sanity, now = self.plans.round_steps is None, self._recorder.clock()
            self.plans.end_round(self.train_step)
            if timing is None or not timing.batches:
                return
            if was_sanity:
                self._eta.sanity_batch_seconds = timing.batch_seconds
                return
            self._eta.validation_seconds, self._round_ended = timing.typical_seconds(now), now
            span = Span(phases.VALIDATION, self.train_step, timing.started, now - timing.started)
            self.phase_totals.add_pause("validation", span)

    def take_news(self, final: bool = False) -> tuple[list[Step], list[Event]]:
        """The steps and events since the last call."""
        with self._lock:
            self._catch_up(final)
            if final:
                self.phase_totals.end_stretch()
            steps, events = self._unreported, self.phase_totals.events
            self._unreported, self.phase_totals.events = [], []
            return steps, events

    def note_finding(self, finding: Finding) -> None:
        with self._lock:
            self._catch_up()
            now = self._recorder.clock()
            if finding.kind == "stall":
                since = now - (finding.figures.get("seconds") or 0.0)
                self.attempt_time.begin_stall(finding.phase or phases.OTHER, since, now)
            elif finding.kind == "recovered":
                self.attempt_time.end_stall(now)

    def attempt_seconds(self, before_the_run: float) -> dict[str, float]:
        with self._lock:
            self._catch_up()
            totals, at = self.phase_totals.totals(), self._recorder.position()
            now = self._recorder.clock()
            return self.attempt_time.parts(totals, at, now, before_the_run, now - self._started)

    def is_complete(self) -> bool:
        """Whether the plan's own steps are known to be done."""
        progress = self.read().progress
        if self.trains:
            return progress.train_steps is not None and progress.train_step >= progress.train_steps
        return progress.steps is not None and progress.step >= progress.steps

    def read(self, state: State = "running", alerts: tuple[Alert, ...] = ()) -> Readings:
        with self._lock:
            self._catch_up()
            now = self._recorder.clock()
            costs, last = self._eta, self._last_batch
            remaining = self.plans.remaining(self.train_step, costs.step_seconds)
            if state == "finished":
                remaining = self._at_the_end(remaining)
                state = state if remaining.step == remaining.steps else "running"
            percent, eta = self._percent_and_eta(remaining, now)
            if state in ("finished", "failed", "interrupted"):
                percent, eta = (100.0, 0.0) if state == "finished" else (percent, None)
            pace = costs.round.batch_seconds if costs.round and not self.trains else None
            epoch = self.plans.epoch + 1 if self.trains and self.plans.plan else 0
            at, (samples, tokens) = self._recorder.position(), self._rates_of_the_job()
            progress = Progress(
                percent=percent,
                eta_seconds=eta,
                train_step=remaining.train_step,
                train_steps=remaining.train_steps,
                epoch=min(epoch, remaining.epochs or epoch),
                epochs=remaining.epochs,
                step=remaining.step,
                steps=remaining.steps,
                phase=at.phase,
                in_phase_seconds=max(now - at.since, 0.0),
                state=state,
                stage=self._stage,
                run_id=self._run_id,
                elapsed_seconds=now - self._started,
                step_seconds=costs.step_seconds if self.trains else pace,
                last_step_seconds=last and last[1],
                last_step_time=last and last[0] + self.phase_totals.wall_offset,
                phase_seconds=self.phase_totals.recent_phase_seconds(),
                alerts=alerts,
                samples_per_second=samples,
                tokens_per_second=tokens,
                goodput=self.goodput,
            )
            return Readings(progress, mean(self._step_seconds), mean(self._epoch_seconds))

    def _rates_of_the_job(self) -> Rates:
        own, mean_rank = self.work.rates(), self.mean_rank
        samples = own.samples and self.replicas and own.samples * self.replicas
        tokens = own.tokens and own.tokens * (self.replicas or self.ranks_with_tokens)
        return Rates(
            samples and samples * (mean_rank.samples or 1.0),
            tokens and tokens * (mean_rank.tokens or 1.0),
        )

    def _at_the_end(self, remaining: RemainingWork) -> RemainingWork:
        """What has run is the whole, except for a test that is planned to follow."""
        plan = self.plans.plan
        if not self.trains or plan is None:
            return remaining._replace(steps=remaining.step)
        step, train_step, epochs = remaining.step, remaining.train_step, self.plans.epoch + 1
        steps = step + (plan.test_steps or 0)
        return RemainingWork(
            step, steps, train_step, train_step, min(epochs, plan.epochs or epochs)
        )

    def _percent_and_eta(
        self, remaining: RemainingWork, now: float
    ) -> tuple[float | None, float | None]:
        shares, etas = [], []
        if remaining.steps is not None:
            shares.append(remaining.step / max(remaining.steps, 1))
        elif remaining.train_steps:  # Validation's length is still unknown.
            shares.append(remaining.train_step / remaining.train_steps)
        if (eta := self._eta.seconds_left(remaining, self.phase_totals.recent)) is not None:
            etas.append(eta)
        plan = self.plans.plan
        if plan is not None and plan.max_seconds is not None:
            left = max(plan.max_seconds - (now - self._planned_at), 0.0)
            limit = plan.max_seconds + plan.spent_seconds
            shares.append(1 - left / limit if limit > 0 else 1.0)
            if etas or not remaining.train_steps:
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
            self._add_steps(steps)  # It adds an epoch's first fetch to the step that it feeds.
            self._unreported += steps
        timing = self._eta.round
        for _ in range(len(self.evaluated)):
            batches, ended = self.evaluated.popleft()
            if timing is None:
                continue
            seconds = timing.add(batches, ended)
            if self.plans.round_steps is not None:
                self.plans.round_steps += batches
                self._add_batches(batches, seconds, ended)

    def _add_span(self, span: Span) -> None:
        ended = span.started + span.seconds
        if span.is_section or span.phase in (phases.CHECKPOINT, *_BETWEEN_EPOCHS):
            self.pauses.append(span)
        if span.phase in _BETWEEN_EPOCHS and span.step > self.plans.start.step:
            is_fetch = span.phase == phases.FIRST_FETCH
            self._epoch_turns.setdefault(span.step, [0.0, 0.0])[is_fetch] += span.seconds
            if is_fetch:
                return  # It is counted with the step that it feeds.
        elif span.phase == phases.CHECKPOINT:
            self.plans.checkpoints += 1
            self._eta.add_checkpoint(span.step, span.seconds, self.plans.start.step)
            self.phase_totals.add_pause("checkpoint", span)
        elif span.phase == phases.VALIDATION_END and self._round_ended is not None:
            after_our_hook = max(ended - self._round_ended, 0.0)
            self._eta.validation_seconds = (self._eta.validation_seconds or 0.0) + after_our_hook
            self._round_ended = None
        elif span.is_section and span.phase not in (phases.PROFILER, phases.REPLAY):
            self._eta.add_section(span.step, span.seconds)
        self.phase_totals.add_span(span)

    def _add_steps(self, steps: list[Step]) -> None:
        begin = 0
        for index, step in enumerate(steps if self._epoch_turns else ()):
            if turn := self._epoch_turns.pop(step.number - step.batches, None):
                gap, fetch = turn
                parts = (step.phases[0] + fetch, *step.phases[1:])
                steps[index] = step._replace(seconds=step.seconds + fetch, phases=parts)
                self._eta.add_steps(steps[begin:index], self.disturbed)
                self._eta.add_epoch_turn(gap, steps[index])
                begin = index + 1
        self._eta.add_steps(steps[begin:], self.disturbed)
        self.work.add_steps(steps)
        self.attempt_time.add_steps(steps, self.phase_totals.stalled_steps)
        self.phase_totals.add_steps(steps)
        for step in steps[-self._step_history :]:
            self._add_batches(step.batches, step.seconds / step.batches, step.ended)

    def _add_batches(self, batches: int, seconds_each: float, ended: float) -> None:
        self._step_seconds.extend([seconds_each] * min(batches, self._step_history))
        self._last_batch = ended, seconds_each
