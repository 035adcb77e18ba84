"""Gives a TimeMonitor to whichever loop a script turns out to run. It imports no framework."""

import json
import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

import wrapt

from ...callbacks.monitor.base import BaseMonitor
from ...common.guard import guarded, shielded
from ._optimizer_steps import OptimizerSteps

_KERAS_CALLBACKS_AT = 5


def attach(options: dict[str, Any], steps: int | None) -> OptimizerSteps:
    """Raises ValueError for a bad option. Run the script inside the result."""
    loop = OptimizerSteps(options, steps)
    # Lightning asks for these, also in the further ranks that it starts by itself.
    os.environ.update(STEPWATCH="1", STEPWATCH_OPTIONS=json.dumps(options))

    def with_monitor(callbacks: list[Any], framework: str) -> list[Any]:
        with shielded("adding a TimeMonitor"):
            if not any(isinstance(each, BaseMonitor) for each in callbacks):
                adapter = import_module(f"..{framework}", __package__)
                return [*callbacks, adapter.TimeMonitor(**options)]
        return callbacks

    def train(wrapped: Callable[..., Any], trainer: Any, args: Any, kwargs: Any) -> Any:
        if handler := getattr(trainer, "callback_handler", None):
            handler.callbacks = with_monitor(handler.callbacks, "transformers")
        return wrapped(*args, **kwargs)

    def fit(wrapped: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        at = _KERAS_CALLBACKS_AT
        given = (args[at] if len(args) > at else kwargs.get("callbacks")) or []
        if hasattr(given, "callbacks"):  # A CallbackList is set up by its maker.
            return wrapped(*args, **kwargs)
        callbacks = with_monitor(
            list(given) if isinstance(given, list | tuple) else [given], "keras"
        )
        if len(args) > at:
            return wrapped(*args[:at], callbacks, *args[at + 1 :], **kwargs)
        return wrapped(*args, **kwargs | {"callbacks": callbacks})

    def wrap(module: str, method: str, wrapper: Callable[..., Any]) -> None:
        hook = guarded(lambda imported: wrapt.wrap_function_wrapper(imported, method, wrapper))
        wrapt.register_post_import_hook(hook, module)

    wrap("transformers.trainer", "Trainer.train", train)
    wrap("keras.src.models.model", "Model.fit", fit)
    wrap("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__", loop.fetch)
    wrapt.register_post_import_hook(loop.hook_optimizers, "torch")
    return loop
