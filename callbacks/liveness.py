"""Tells when a `fit` that gives no hook for an exception is over."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType


def frame_liveness(*names: str) -> Callable[[], bool] | None:
    """Find the nearest calling function with one of these names, or return None.

    The result says, from any thread, whether that call is still under way.
    """
    watched = next((f for f in _outwards(sys._getframe(1)) if f.f_code.co_name in names), None)
    if watched is None:
        return None
    # Holding the frame itself would keep its model and batches alive after an exception.
    thread, identity, code = threading.get_ident(), id(watched), watched.f_code

    def still_running() -> bool:
        frames = _outwards(sys._current_frames().get(thread))
        return any(id(frame) == identity and frame.f_code is code for frame in frames)

    return still_running


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
