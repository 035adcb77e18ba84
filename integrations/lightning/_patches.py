"""The methods of a Lightning Trainer that are wrapped, because no hook says when they run."""

from .._patching import Patch

_LOOP = "fit_loop.epoch_loop"

PATCHES = {
    # The callbacks' own hook comes late, and not at all for a checkpoint of weights only.
    "checkpoints": [Patch("save_checkpoint", "begin_checkpoint", "end_checkpoint")],
    # A validation starts its loader before its first hook, and a trace leaves that out too.
    "whole validations": [Patch(f"{_LOOP}.val_loop.run", "begin_validation", "end_validation")],
    # A call of our own would give a CSV file a second row, and W&B a second step.
    "logs": [Patch("_logger_connector.log_metrics", around="_log_with_figures")],
    "MLFlowLogger": [Patch("log_metrics", around="_log_without_figures")],
    "loaders": [
        Patch("fit_loop.setup_data", before="_before_train_setup"),
        Patch(f"{_LOOP}.val_loop.setup_data", around="_set_up_validation"),
    ],
    # All that Lightning's own pair does is call its profiler.
    "fetches": [
        Patch(f"{_LOOP}._on_before_fetch", instead="begin_fetch", optional=True),
        Patch(f"{_LOOP}._on_after_fetch", instead="_do_nothing", optional=True),
    ],
    "fetches under a profiler": [Patch(f"{_LOOP}._on_before_fetch", "begin_fetch", optional=True)],
    "fetches inside the step": [Patch(f"{_LOOP}._on_after_fetch", "begin_batch")],
}
