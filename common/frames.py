"""The calls that a thread is in. Frameworks keep much from their callbacks that these show."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple


class RunningCall(NamedTuple):
    function: str = ""
    variables: Mapping[str, Any] = {}
    still_running: Callable[[], bool] | None = None
    """Any thread may ask. It keeps the call's variables alive, so drop it when the run ends."""


def frames_of(thread: int) -> Iterator[FrameType]:
    """The frames of the thread with this `ident`, innermost first. None if it has ended."""
    frame = sys._current_frames().get(thread)
    while frame is not None:
        yield frame
        frame = frame.f_back


def find_call(*functions: str, package: str | None = None) -> RunningCall:
    """This thread's innermost call of one of `functions`, or an empty RunningCall."""
    thread = threading.get_ident()
    for found in frames_of(thread):
        name = found.f_code.co_name
        if name in functions and package in (None, _package_of(found)):
            break
    else:
        return RunningCall()
    # The frame itself is held, since the next call's frame could get the same id.
    return RunningCall(name, found.f_locals, lambda: found in frames_of(thread))


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
