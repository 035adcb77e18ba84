"""The plan of `Model.train` and `Model.fit`. Callbacks are told only a part of it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...runtime.progress.plan import LoopPosition, Plan


def training_plan(state: Mapping[str, Any], call: Mapping[str, Any]) -> tuple[Plan, LoopPosition]:
    """`state` is what a callback gets, and `call` holds the arguments of `Model._train`."""
    first = call.get("initial_epoch", 0)
    epochs, length = first + state["epoch_num"], state["batch_num"]
    if not state["dataset_sink_mode"]:  # A CPU ignores sink mode, but `batch_num` is a sink's.
        length = state["train_dataset"].get_dataset_size()
    plan, start = Plan(epochs, length), LoopPosition(first * length, first)
    if (data := call.get("valid_dataset")) is None:
        return plan, start
    frequency = call["valid_frequency"]
    every = range(frequency, epochs + 1, frequency) if isinstance(frequency, int) else frequency
    chosen = {epoch for epoch in every if 0 < epoch <= epochs}
    plan = replace(plan, val_steps=data.get_dataset_size(), validations=len(chosen))
    return plan, start._replace(validations=sum(epoch <= first for epoch in chosen))
