"""The methods of Keras's objects that are wrapped. A model has them, unless the key says other."""

from .._patching import Patch

_CHECKPOINT = ("begin_checkpoint", "end_checkpoint")

PATCHES = {
    "fit": [Patch("train_function", around="_run_step", optional=True)],
    "test": [Patch("test_function", around="_run_step", optional=True)],
    "predict": [Patch("predict_function", around="_run_step", optional=True)],
    "timed saves": [Patch("save", around="_save"), Patch("save_weights", around="_save")],
    "untraced saves": [Patch("save", *_CHECKPOINT), Patch("save_weights", *_CHECKPOINT)],
    "tf.data.Iterator": [Patch("get_next_as_optional", around="_tensorflow_fetch", optional=True)],
    "tf.Optional": [Patch("get_value", around="_counted", optional=True)],
    "CallbackList": [Patch("on_train_batch_end", around="_fetch_afterwards")],
    "ProgbarLogger": [Patch("on_epoch_end", around="_print_without_figures")],
}
