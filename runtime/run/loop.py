"""What an adapter says about the loop that its callbacks are about to watch."""

import os
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Loop:
    owner: object
    """The Trainer or the like. Callbacks that name the same object share one run."""
    framework: str
    stage: str = "fit"
    root: str | os.PathLike[str] | None = None
    """The framework's own folder, under which the default run folder is made."""
    rank: int | None = None
    world_size: int | None = None
    """Both are None where the framework leaves them to torch, JAX or TensorFlow."""
    still_running: Callable[[], bool] | None = None
    """For a framework that has no hook for an exception. Any thread may ask."""
