"""What the callbacks of one run tell each other within a process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...common.guard import guarded
from ..steps.recorder import Recorder
from ..steps.timeline import Section


class Signals:
    def __init__(self) -> None:
        self.busy_with: str | None = None
        """Work of ours that holds the training thread now. It is no stall."""
        self.profiling = False
        """Set from a window's warm-up to its end. Such steps say nothing about the job's pace."""
        self.on_busy: list[Callable[[str | None], None]] = []
        """Called on the training thread with the reason, and with None afterwards."""
        self.recorders: list[Recorder] = []
        self.on_section: list[Callable[[bool], None]] = []
        """Called on the training thread with True as a section begins, and False as it ends."""
        self.on_slowdown: list[Callable[[str], None]] = []
        """Called on rank 0, from a background thread, with what was found."""

    @contextmanager
    def busy(self, reason: str) -> Iterator[None]:
        outer = self.busy_with
        self._set_busy(reason)
        try:
            yield
        finally:
            self._set_busy(outer)

    @contextmanager
    def section(self, section: Section) -> Iterator[None]:
        recorders, listeners = list(self.recorders), list(self.on_section)
        for recorder in recorders:
            recorder.begin_section(section)
        for listener in listeners:
            guarded(listener)(True)
        try:
            yield
        finally:
            for listener in listeners:
                guarded(listener)(False)
            for recorder in recorders:
                recorder.end_section(section)

    def slowdown(self, reason: str) -> None:
        for listener in list(self.on_slowdown):
            listener(reason)

    def _set_busy(self, reason: str | None) -> None:
        self.busy_with = reason
        for listener in list(self.on_busy):
            listener(reason)
