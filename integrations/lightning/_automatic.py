"""The monitor that STEPWATCH=1 adds to a Trainer that has none."""

from typing import Any

from ...common.frames import find_call
from ._callbacks import TimeMonitor


class AutomaticTimeMonitor(TimeMonitor):
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # The module's `configure_callbacks` can bring a monitor after the Trainer was built.
        others = [callback for callback in trainer.callbacks if callback is not self]
        if _holds_a_monitor(others):
            trainer.callbacks = others
        else:
            super().setup(trainer, pl_module, stage)


def monitors_to_add(**options: Any) -> list[object]:
    # Lightning gives a factory no arguments. If no Trainer is found, `setup` still sees to it.
    connector = find_call("on_trainer_init").variables.get("self")
    callbacks = getattr(getattr(connector, "trainer", None), "callbacks", [])
    return [] if _holds_a_monitor(callbacks) else [AutomaticTimeMonitor(**options)]


def _holds_a_monitor(callbacks: list[object]) -> bool:
    return any(isinstance(callback, TimeMonitor) for callback in callbacks)
