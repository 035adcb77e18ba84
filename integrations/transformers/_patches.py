"""The methods of a Hugging Face Trainer, and of its printing callbacks, that are wrapped."""

from .._patching import Patch

PATCHES = {
    "pauses": [
        Patch("evaluate", "_begin_evaluation", "_end_evaluation"),
        Patch("predict", "_begin_evaluation", "_end_evaluation"),
        Patch("_save_checkpoint", "begin_checkpoint", "_end_save"),
    ],
    "steps": [Patch("get_batch_samples", around="_fetch"), Patch("log", around="_log_figures")],
    "printers": [Patch("on_log", around="_print_without_figures")],
}
