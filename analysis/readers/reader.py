"""The kinds of trace that can be read. The rest of the analysis knows none of them by name."""

from collections.abc import Iterator
from typing import Any, Protocol

from ..summary import RankSummary
from .ascend import reader as ascend
from .kineto import reader as kineto


class Reader(Protocol):
    """Reads one kind of trace, which is one file or one folder for each rank. A module will do."""

    def trace_of(self, path: str, *, even_damaged: bool) -> str | None:
        """The trace that `path` is or lies in, or None if it is not of this kind.

        `even_damaged` also asks for what merely looks like a trace, so that reading can report it.
        """

    def summarize(self, path: str) -> list[RankSummary]:
        """One for each rank in the trace. Raise InputError, naming the trace, if it is unusable."""

    def read_events(self, path: str, rank: int | None = None) -> Iterator[list[dict[str, Any]]]:
        """All events in Chrome's trace format, some thousands at a time, for Perfetto.

        `rank` picks one rank's from a trace that holds several.
        """


# Asked in this order. Kineto's reader takes any file of Chrome events, so it stays last.
READERS: list[Reader] = [ascend, kineto]


def trace_of(path: str, *, even_damaged: bool = False) -> str | None:
    traces = (reader.trace_of(path, even_damaged=even_damaged) for reader in READERS)
    return next(filter(None, traces), None)


def reader_of(path: str) -> Reader:
    """The last reader gets what no other claims, and then says what is wrong with it."""
    claiming = (each for each in READERS[:-1] if each.trace_of(path, even_damaged=True))
    return next(claiming, READERS[-1])


def summarize(path: str) -> RankSummary:
    """Read one rank's trace at a path or URL. Raise InputError, naming it, if it is unusable."""
    (summary,) = reader_of(str(path)).summarize(str(path))
    return summary
