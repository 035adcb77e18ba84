"""Python stacks: taking them, reading faulthandler's dumps, and finding the user's own line."""

import functools
import linecache
import os
import re
import sysconfig
import threading
from collections.abc import Sequence
from pathlib import Path, PurePath

from ...common.frames import frames_of
from ...common.secrets import without_literals
from ...formats.stall_report import TRAINING_THREAD, Frame

Frames = tuple[Frame, ...]

_MOST_FRAMES = 100
_MOST_THREADS = 16
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_OWN_FOLDERS = tuple(
    f"{Path(__file__).parents[2] / name}{os.sep}"
    for name in ("callbacks", "common", "formats", "integrations", "runtime")
)
_TRAINERS = {"lightning", "pytorch_lightning", "lightning_fabric", "keras", "transformers"}
_TOOLKITS = {"torch", "accelerate", "lightning_utilities", "tqdm", "jax", "numpy", "torchmetrics"}
_DUMPED_THREAD = re.compile(r"(?:Current t|T)hread (0x[0-9a-f]+)")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def thread_stack(thread: int) -> Frames:
    """Outermost first. The source text is left out, since the disk may be what hangs."""
    return tuple(
        Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
        for frame in reversed(list(frames_of(thread))[:_MOST_FRAMES])
    )


def all_stacks(training_thread: int) -> dict[str, Frames]:
    """The stacks of the job's threads by name, the training thread's first."""
    stacks = {TRAINING_THREAD: thread_stack(training_thread)}
    for thread in threading.enumerate():
        ours = thread.name.startswith("stepwatch-")
        if thread.ident and thread.ident != training_thread and not ours:
            name = f"{thread.name} (another)" if thread.name in stacks else thread.name
            if len(stacks) < _MOST_THREADS:
                stacks[name] = thread_stack(thread.ident)
    return stacks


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


def users_line(stack: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's own code, which may itself be an installed package."""
    called_by_framework = None
    for depth in reversed(range(len(stack))):
        frame = stack[depth]
        package = _package(frame.file)
        if package is None:
            return frame
        if package in _TRAINERS and called_by_framework:
            return called_by_framework  # Beyond the trainer there is only the call of fit().
        if package not in _TRAINERS | _TOOLKITS | {""}:
            same = (each for each in reversed(stack[depth:]) if _package(each.file) == package)
            called_by_framework = next(same)
    return called_by_framework


def framework_of(frame: Frame) -> str | None:
    """The name of the framework that a frame is in, or None for code that the user chose."""
    package = _package(frame.file)
    if package == "":
        return "stepwatch" if frame.file.startswith(_OWN_FOLDERS) else "Python"
    return package if package in _TRAINERS | _TOOLKITS else None


def _package(file: str) -> str | None:
    """The installed package that a file is in; "" for Python's and ours; None for any other."""
    if file.startswith(_OWN_FOLDERS) or file.startswith("<frozen "):
        return ""
    parts = PurePath(file).parts
    for index in reversed(range(len(parts) - 1)):
        if parts[index] in ("site-packages", "dist-packages"):
            return parts[index + 1]
    return "" if file.startswith(_STANDARD_LIBRARY) else None
