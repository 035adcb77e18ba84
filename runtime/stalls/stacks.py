"""Python stacks: taking them, and reading faulthandler's dumps."""

import functools
import linecache
import re
import sys
import threading
from contextlib import suppress
from types import FrameType

from ...analysis.hangs.snapshot import Frames
from ...common.frames import frames_of
from ...common.secrets import without_literals
from ...formats.stall_report import TRAINING_THREAD, Frame

_MOST_FRAMES = 100
_MOST_THREADS = 16
_DUMPED_THREAD = re.compile(r"(?:Current t|T)hread (0x[0-9a-f]+)")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def training_frames(thread: int) -> list[FrameType]:
    """Innermost first. On a GPU, backward goes on in a thread that `threading` does not know."""
    frames = list(frames_of(thread))
    if frames and frames[0].f_code.co_name in ("_engine_run_backward", "backward"):
        known = {t.ident for t in threading.enumerate() if not t.name.startswith("Dummy-")}
        for other in sys._current_frames().keys() - known - {thread}:
            return [*frames_of(other), *frames]
    return frames


def as_stack(frames: list[FrameType]) -> Frames:
    """Outermost first. The source text is left out, since the disk may be what hangs."""
    return tuple(
        Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
        for frame in reversed(frames[:_MOST_FRAMES])
    )


def training_stack(thread: int) -> Frames:
    return as_stack(training_frames(thread))


def all_stacks(training_thread: int) -> dict[str, Frames]:
    """The stacks of the job's threads by name, the training thread's first."""
    stacks = {TRAINING_THREAD: training_stack(training_thread)}
    for thread in threading.enumerate():
        ours = thread.name.startswith("stepwatch-")
        if thread.ident and thread.ident != training_thread and not ours:
            name = f"{thread.name} (another)" if thread.name in stacks else thread.name
            if len(stacks) < _MOST_THREADS:
                stacks[name] = as_stack(list(frames_of(thread.ident)))
    return stacks


def metric_being_synced(frames: list[FrameType]) -> str | None:
    """Lightning reduces a metric after the hook that logged it, so no frame is the user's."""
    for frame in frames:
        if frame.f_code.co_name == "compute" and "logger_connector" in frame.f_code.co_filename:
            with suppress(AttributeError, KeyError):
                meta = frame.f_locals["self"].meta
                return f"to sync the metric {meta.name!r}, which {meta.fx} logged"
    return None


def with_source(frame: Frame) -> Frame:
    """With its line of code, in which no string can give away a token."""
    code = "".join(
        _masked_lines("".join(linecache.getlines(frame.file)))[frame.line - 1 : frame.line]
    )
    return Frame(frame.file, frame.line, frame.function, code.strip())


@functools.lru_cache(maxsize=32)
def _masked_lines(source: str) -> list[str]:
    return without_literals(source).split("\n")


def read_dump(text: str) -> dict[int, Frames]:
    """The stacks in one of faulthandler's dumps, by thread. 0 is the thread it interrupted."""
    stacks: dict[int, list[Frame]] = {}
    frames: list[Frame] = []
    for line in text.splitlines():
        if heading := _DUMPED_THREAD.match(line):
            frames = stacks[int(heading[1], 16)] = []
            if line.startswith("Current"):
                stacks[0] = frames
        elif found := _DUMPED_FRAME.match(line):
            frames.append(Frame(found[1], int(found[2]), found[3]))
    return {thread: tuple(reversed(frames)) for thread, frames in stacks.items()}
