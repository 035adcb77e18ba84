"""The monitor that STEPWATCH=1 adds to a Trainer that has none."""

from __future__ import annotations

import sys
from typing import Any

from ._monitor import TimeMonitor


class AutomaticTimeMonitor(TimeMonitor):
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # The module's `configure_callbacks` can bring a monitor after the Trainer was built.
        others = [callback for callback in trainer.callbacks if callback is not self]
        if _holds_a_monitor(others):
            trainer.callbacks = others


def monitors_to_add() -> list[object]:
    return (
        []
        if _holds_a_monitor(_callbacks_of_the_trainer_being_built())
        else [AutomaticTimeMonitor()]
    )


def _holds_a_monitor(callbacks: list[object]) -> bool:
    return any(isinstance(callback, TimeMonitor) for callback in callbacks)


def _callbacks_of_the_trainer_being_built() -> list[object]:
    """Lightning gives a factory no arguments. If this finds nothing, `setup` still sees to it."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "on_trainer_init":
        frame = frame.f_back
    trainer = getattr(frame and frame.f_locals.get("self"), "trainer", None)
    return list(getattr(trainer, "callbacks", ()))
