"""Tells when a `fit` that gives no hook for an exception is over."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType


def frame_liveness(*names: str) -> Callable[[], bool] | None:
    """Find the nearest calling function with one of these names, or return None.

    The result says, from any thread, whether that call is still under way. It keeps the
    call's variables alive, so drop it when the run ends.
    """
    watched = next((f for f in _outwards(sys._getframe(1)) if f.f_code.co_name in names), None)
    if watched is None:
        return None
    thread = threading.get_ident()

    def still_running() -> bool:
        # The frame itself is held, since the next call's frame could get the same id.
        return any(frame is watched for frame in _outwards(sys._current_frames().get(thread)))

    return still_running


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
