"""What MindSpore has no hook for, by the object that has it."""

from .._patching import Patch

PATCHES = {
    "CallbackManager": [Patch("on_train_step_end", around="_fetch_afterwards")],
    "ModelCheckpoint's module": [Patch("save_checkpoint", around="_save")],
}
