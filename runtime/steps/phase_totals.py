"""Where a run's time went: totals by phase, the recent steps, and the events that chart them."""

from collections import defaultdict, deque
from operator import truediv

from ...formats.events import Event, PaceEvent, PauseEvent
from .phases import (
    BACKWARD,
    FORWARD,
    OPTIMIZER,
    OURS,
    PREDICT,
    STEP_PHASES,
    TEST,
    VALIDATION,
    WAITING,
    WARM_UP,
)
from .timeline import MOST_PHASES, Span, Step
from .warm_up import WarmUp

_COMPUTING = [STEP_PHASES.index(phase) for phase in (FORWARD, BACKWARD, OPTIMIZER)]
_EVALUATING = (VALIDATION, TEST, PREDICT)
# A pace event covers a hundredth of the steps so far, so a million steps take about a thousand.
_STRETCHES_PER_RUN = 100
_LONGEST_STRETCH_SECONDS = 300.0
_SHORTEST_CHARTED_SECTION_SECONDS = 1.0


class PhaseTotals:
    """`wall_offset` turns the recorder's clock into the wall clock, for events."""

    def __init__(self, step_history: int, wall_offset: float) -> None:
        self.recent: deque[Step] = deque(maxlen=step_history)
        self.events: list[Event] = []
        self.sections: set[str] = set()
        """The phases that the user has named."""
        self.stalled_steps: set[int] = set()
        self.warm_up = WarmUp()
        self.wall_offset = wall_offset
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._unproductive = 0.0
        self._batches = 0
        self._stretch = _Stretch()

    def add_steps(self, steps: list[Step]) -> None:
        self.recent.extend(steps)
        self.warm_up.add_steps(steps, self.stalled_steps)
        if self.stalled_steps:
            for step in steps:
                if step.number in self.stalled_steps:
                    self.stalled_steps.discard(step.number)
                    self._unproductive += sum(step.phases[i] - step.waited[i] for i in _COMPUTING)
        begin = 0
        while begin < len(steps):
            room = max(self._batches // _STRETCHES_PER_RUN - self._stretch.batches, 1)
            self._stretch.add(steps[begin : begin + room])
            begin += room
            is_full = self._stretch.batches >= self._batches // _STRETCHES_PER_RUN
            if is_full or sum(self._stretch.seconds) >= _LONGEST_STRETCH_SECONDS:
                self.end_stretch()

    def add_span(self, span: Span) -> None:
        phase = span.phase
        if span.is_section and phase not in OURS:
            if span.seconds >= _SHORTEST_CHARTED_SECTION_SECONDS:
                self.add_pause("section", span, phase)
            if phase not in self.sections and len(self.sections) >= MOST_PHASES:
                phase = "other sections"
            self.sections.add(phase)
        else:
            phase = VALIDATION if phase.startswith(VALIDATION) else phase.partition(" (")[0]
        self._seconds[phase] += span.seconds

    def add_pause(self, kind: str, span: Span, name: str | None = None) -> None:
        time = round(span.started + span.seconds + self.wall_offset, 3)
        self.events.append(
            PauseEvent(kind=kind, time=time, train_step=span.step, seconds=span.seconds, phase=name)
        )

    def end_stretch(self) -> None:
        stretch, self._stretch = self._stretch, _Stretch()
        if stretch.last is None:
            return
        self._batches += stretch.batches
        for phase, seconds, waited in zip(
            STEP_PHASES, stretch.seconds, stretch.waited, strict=True
        ):
            self._seconds[phase] += seconds - waited
            self._seconds[WAITING] += waited
        event = PaceEvent(
            time=round(stretch.last.ended + self.wall_offset, 3),
            train_step=stretch.last.number,
            steps=stretch.batches,
            step_seconds=sum(stretch.seconds) / stretch.batches,
            slowest_seconds=stretch.slowest,
            phases=_per_batch(stretch.seconds, stretch.batches),
            waited=_per_batch(stretch.waited, stretch.batches),
        )
        self.events.append(event)

    def recent_phase_seconds(self) -> dict[str, float]:
        """The mean time of each part of a step, over the recent batches."""
        if not self.recent:
            return {}
        _, batches, _, _, phases, *_ = zip(*self.recent, strict=True)
        return _per_batch([sum(column) for column in zip(*phases, strict=True)], sum(batches))

    def totals(self) -> dict[str, float]:
        """Seconds by phase, of all that has ended. Call `end_stretch` first."""
        totals = self._seconds.copy()
        for phase, excess in self.warm_up.seconds().items():
            totals[phase] -= excess
            totals[WARM_UP] += excess
        return {phase: seconds for phase, seconds in totals.items() if seconds > 0}

    def productive_seconds(self, trains: bool) -> float | None:
        """Time in the model's own work: no loading, waiting, compiling or stalled step."""
        phases = [STEP_PHASES[index] for index in _COMPUTING] if trains else _EVALUATING
        if trains and not self._seconds.get(FORWARD):
            return None  # The step's parts were not marked.
        totals = self.totals()
        return max(sum(totals.get(phase, 0.0) for phase in phases) - self._unproductive, 0.0)


class _Stretch:
    def __init__(self) -> None:
        self.batches = 0
        self.slowest = 0.0
        self.seconds = self.waited = [0.0] * len(STEP_PHASES)
        self.last: Step | None = None

    def add(self, steps: list[Step]) -> None:
        # Column by column: this shares the interpreter with training.
        _, batches, _, seconds, phases, waited, *_ = zip(*steps, strict=True)
        self.batches += sum(batches)
        self.slowest = max(self.slowest, *map(truediv, seconds, batches))
        self.seconds = [sum(column) for column in zip(self.seconds, *phases, strict=True)]
        self.waited = [sum(column) for column in zip(self.waited, *waited, strict=True)]
        self.last = steps[-1]


def _per_batch(seconds: list[float], batches: int) -> dict[str, float]:
    return {phase: total / batches for phase, total in zip(STEP_PHASES, seconds, strict=True)}
