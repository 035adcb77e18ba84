"""`stepwatch.section`: a phase that the user names."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ...common.arguments import number
from ...common.formatting import printable
from ...common.secrets import without_credentials
from ..steps.phases import PROFILER, WAITING, is_regular
from ..steps.timeline import Section
from .run import run_of_this_thread

_LONGEST_NAME = 100


@contextmanager
def section(name: str, seconds: float | None = None) -> Iterator[None]:
    """Time a block apart from the steps, under its own name.

    It is a stall once it has lasted `seconds`; without them, it is judged as a checkpoint is.
    Outside a run, and on any thread but the one that trains, it does nothing.
    """
    if not isinstance(name, str):
        raise TypeError(f"a section's name must be a string, not {name!r}")
    if not name.strip():
        raise ValueError(f"a section's name must hold some text, not {name!r}")
    limit = None if seconds is None else number("seconds", seconds, above=True)
    name = printable(without_credentials("".join(name)))[:_LONGEST_NAME]
    is_taken = is_regular(name) or name in (PROFILER, WAITING)
    with open_section(Section(f"section {name}" if is_taken else name, limit)):
        yield


def open_section(section: Section) -> AbstractContextManager[None]:
    run = run_of_this_thread()
    return run.section(section) if run else nullcontext()
