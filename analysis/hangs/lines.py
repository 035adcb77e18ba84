"""Which frames of a stack are the user's own."""

import functools
import os
import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path, PurePath

from ...formats.stall_report import Frame

OWN_FOLDERS = tuple(
    f"{Path(__file__).parents[2] / name}{os.sep}"
    for name in ("_commands", "callbacks", "common", "formats", "integrations", "runtime")
) + tuple(str(Path(__file__).parents[2] / name) for name in ("__main__.py", "_cli.py"))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_ANY_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python3\.\d+/")  # A dump comes from elsewhere.
_TRAINERS = {"lightning", "pytorch_lightning", "lightning_fabric", "keras", "transformers"}
_TOOLKITS = {"torch", "accelerate", "lightning_utilities", "tqdm", "jax", "numpy", "torchmetrics"}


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
        return "stepwatch" if frame.file.startswith(OWN_FOLDERS) else "Python"
    return package if package in _TRAINERS | _TOOLKITS else None


@functools.lru_cache(maxsize=4_096)
def _package(file: str) -> str | None:
    """The installed package that a file is in; "" for Python's and ours; None for any other."""
    if file.startswith((*OWN_FOLDERS, "<frozen ")):
        return ""
    parts = PurePath(file).parts
    for index in reversed(range(len(parts) - 1)):
        if parts[index] in ("site-packages", "dist-packages"):
            return parts[index + 1]
    return "" if file.startswith(_STANDARD_LIBRARY) or _ANY_STANDARD_LIBRARY.search(file) else None
