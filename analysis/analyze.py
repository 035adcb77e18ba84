"""Traces in, results out."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from contextlib import closing
from itertools import chain

from ..common.errors import InputError
from ..common.formatting import printable
from ..common.locations import Locations
from ..common.secrets import without_credentials
from ..formats.analysis import Analysis, Unreadable
from .analyze_window import analyze_window
from .group_traces import split_windows
from .metrics.machine import ProbeSource, add_machine_share, load_probe
from .readers.discovery import FoundTraces, open_traces
from .summary import RankSummary
from .workers import read_all

MOST_NAMED_FILES = 20


def analyze(
    paths: Locations,
    executor: Executor | None = None,
    *,
    progress: Callable[[int, int], object] | None = None,
    probe: ProbeSource | None = None,
) -> Analysis:
    """Analyse the profiler traces in files, folders, archives or fsspec URLs.

    Args:
        paths: One path or several. Folders are searched to any depth.
        executor: Reads the traces. By default this machine's cores do.
        progress: Called as `progress(files_read, files)`.
        probe: The result of `stepwatch probe`, as a path or as its decoded JSON. It adds each
            collective's bandwidth as a share of what the machine can do.

    Raises:
        InputError: A path is missing, or no file could be read. If only some could not, they are
            listed in `unreadable` and the rest are analysed.
    """
    if executor is not None and not callable(getattr(executor, "submit", None)):
        raise TypeError(f"executor must be a concurrent.futures.Executor or None, not {executor!r}")
    machine = None if probe is None else load_probe(probe)
    with open_traces(paths) as found:
        summaries, unreadable = _read(found, executor, progress or (lambda *_: None))
    analysis = analyze_summaries(summaries, unreadable)
    if machine is not None:
        add_machine_share(analysis, machine)
    return analysis


def _read(
    found: FoundTraces, executor: Executor | None, progress: Callable[[int, int], object]
) -> tuple[list[RankSummary], list[Unreadable]]:
    summaries = []
    unreadable = [Unreadable(path=name, reason=why) for name, why in found.damage.items()]
    progress(0, len(found.names))
    # The caller's executor may be on other machines, which cannot see what was unpacked here.
    theirs = [path for path in found.names if executor and path not in found.unpacked]
    ours = [path for path in found.names if not executor or path in found.unpacked]
    # Closing ends the workers, on Ctrl-C too.
    with closing(read_all(theirs, executor)) as there, closing(read_all(ours, None)) as here:
        for done, (path, outcome) in enumerate(chain(there, here), 1):
            if isinstance(outcome, Unreadable):
                reason = without_credentials(outcome.reason)
                unreadable.append(Unreadable(path=found.names[path], reason=reason))
            else:
                for summary in outcome:
                    summary.path = found.names[path]
                    summaries.append(summary)
            progress(done, len(found.names))
    return summaries, unreadable


def analyze_summaries(
    summaries: Iterable[RankSummary], unreadable: Iterable[Unreadable] = ()
) -> Analysis:
    """Analyse traces that were already reduced, given in any order."""
    lost = sorted(unreadable, key=lambda each: each.path)
    notes = [printable(f"{each.path}: {each.reason}") for each in lost]
    windows = [analyze_window(each) for each in split_windows(summaries)]
    if not windows:
        more = f" (and {len(lost) - 1} more that could not be read)" if len(lost) > 1 else ""
        raise InputError(notes[0] + more if notes else "no traces were given")
    notes = [f"skipped {note}" for note in notes[:MOST_NAMED_FILES]]
    if len(lost) > MOST_NAMED_FILES:
        notes.append(f"skipped {len(lost) - MOST_NAMED_FILES} more unreadable files")
    for window in [each for each in windows if each.missing_ranks] or windows[:1]:
        window.warnings[:0] = notes
    return Analysis(windows=windows, unreadable=lost)
