"""Traces in, results out."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from contextlib import closing

from ..common.errors import InputError
from ..common.formatting import printable
from ..common.locations import Locations
from ..common.secrets import url_without_credentials, without_credentials
from ..formats.analysis import Analysis, Unreadable
from .analyze_window import analyze_window
from .group_traces import split_windows
from .metrics.machine import ProbeSource, add_machine_share, load_probe
from .readers.discovery import find_traces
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
    """Analyse the PyTorch profiler traces in files, folders or fsspec URLs.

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
    files = find_traces(paths)
    # A worker elsewhere has another working directory.
    files = list(dict.fromkeys(each if "://" in each else os.path.abspath(each) for each in files))
    summaries, unreadable = [], []
    if progress:
        progress(0, len(files))
    with closing(read_all(files, executor)) as outcomes:  # Ends the workers on Ctrl-C too.
        for done, outcome in enumerate(outcomes, 1):
            outcome.path = url_without_credentials(outcome.path)
            if isinstance(outcome, Unreadable):
                outcome.reason = without_credentials(outcome.reason)
                unreadable.append(outcome)
            else:
                summaries.append(outcome)
            if progress:
                progress(done, len(files))
    analysis = analyze_summaries(summaries, unreadable)
    if machine is not None:
        add_machine_share(analysis, machine)
    return analysis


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
