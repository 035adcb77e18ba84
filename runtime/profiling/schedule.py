"""Which steps are recorded. Steps are the run's own batch numbers, from 0."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PlannedWindow:
    """Warms up from step `begin`, and records from `start` up to but not including `stop`."""

    begin: int
    start: int
    stop: int
    reason: str = "schedule"
    also_ranks: tuple[int, ...] = ()  # They record it besides the usual ones, such as a straggler.

    def __str__(self) -> str:
        return step_range(self.start, self.stop - 1)

    def name(self, run_id: str) -> str:
        return f"{run_id}-step{self.start:08}"


def step_range(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first}-{last}"


@dataclass(frozen=True)
class Schedule:
    """`torch.profiler.schedule` as arithmetic, counted from the step `origin`."""

    skip_first: int
    wait: int
    warmup: int
    active: int
    repeat: int
    skip_first_wait: bool = False
    enabled: bool = True
    origin: int = 0

    def window_from(self, begin: int, reason: str = "schedule") -> PlannedWindow:
        return PlannedWindow(begin, begin + self.warmup, begin + self.warmup + self.active, reason)

    def ending_after(self, step: int) -> PlannedWindow | None:
        """The first scheduled window that is not over at `step`."""
        cycle = self.wait + self.warmup + self.active
        first_cycle = self.origin + self.skip_first - (self.wait if self.skip_first_wait else 0)
        index = max(0, (step - first_cycle) // cycle)
        if not self.enabled or 0 < self.repeat <= index:
            return None
        return self.window_from(first_cycle + index * cycle + self.wait)

    def fit(self, earliest: int, reason: str) -> PlannedWindow:
        """A window from `earliest` on: an extra one, or the scheduled one that is in its way."""
        extra = self.window_from(earliest, reason)
        scheduled = self.ending_after(earliest)
        if scheduled is None or extra.stop <= scheduled.begin:
            return extra
        return scheduled if scheduled.start >= earliest else self.fit(scheduled.stop, reason)
