"""From paths to a report."""

import html
import os
import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field

from ...common.errors import InputError
from ...common.locations import Location, Locations, as_strings
from ...formats.analysis import Analysis
from ...formats.stored import decode
from ..export.target import folder_and_name
from ..load.run_record import RunRecord, find_run_folder, open_folder, read_run
from .render import render
from .window_view import MOST_WINDOWS

OnProgress = Callable[[int, int], None]


@dataclass(frozen=True)
class Report:
    """A finished page. As the last value of a notebook's cell, it shows inline."""

    html: str = field(repr=False)
    headline: str
    run_folder: str | None = None  # None for a report of bare traces

    def save(self, path: Location) -> str:
        """Write the page, whole or not at all, to a path or fsspec URL. Return where it is."""
        folder, name = folder_and_name(os.fspath(path))
        folder.write_bytes(name, self.html.encode())
        return folder.url(name)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and scripts apart from the notebook's.
        return (
            '<iframe title="stepwatch report" sandbox="allow-scripts allow-downloads" '
            f'style="width:100%;height:900px;border:0" srcdoc="{html.escape(self.html)}"></iframe>'
        )


def report(
    paths: Locations,
    *,
    probe: Location | None = None,
    run_id: str | None = None,
    progress: OnProgress | None = None,
) -> Report:
    """Make the report of a run folder, of an `analysis.json`, or of any PyTorch job's traces.

    `probe` is a result of `stepwatch probe`. `run_id` picks one of a folder's runs. `progress` is
    called as f(files_done, files_total) while traces are read. Unusable input raises InputError.
    """
    names = as_strings(paths)
    folder = find_run_folder(names[0]) if len(names) == 1 else None
    if folder is None and run_id is not None:
        raise InputError(f"{', '.join(names)}: not a run folder, so it has no run {run_id!r}")
    record = read_run(folder, run_id) if folder else None
    analysis = _completed(record, progress) if record else _bare(names, progress)
    if probe is not None:
        from ...analysis.metrics.machine import add_machine_share

        add_machine_share(analysis or Analysis(windows=[]), probe)
    title = record.run_id if record else posixpath.basename(open_folder(names[0]).location)
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    page, headline = render(record, analysis, title + more)
    return Report(page, headline, folder.location if folder else None)


def _bare(names: list[str], progress: OnProgress | None) -> Analysis:
    if len(names) == 1:
        place = open_folder(names[0])
        if place.location.endswith("analysis.json") and place.fs.isfile(place.root):
            return decode(place.fs.cat_file(place.root), Analysis, names[0])
        if place.fs.isdir(place.root) and place.exists("analysis.json"):
            try:
                return _analyze(names, progress)
            except InputError:  # The output folder of `stepwatch analyze` has no traces.
                return _bare([place.address("analysis.json")], progress)
    return _analyze(names, progress)


def _completed(record: RunRecord, progress: OnProgress | None) -> Analysis | None:
    """The stored analysis, with the windows that the job did not live to analyse."""
    stored = record.analysis.windows if record.analysis else []
    known = {f"step{step:08}" for window in stored for step in window.steps}
    rest = [name for name in record.trace_folders if name.rpartition("-")[2] not in known]
    if not rest:
        return record.analysis
    try:
        analysis = _analyze(list(map(record.folder.address, rest[-MOST_WINDOWS:])), progress)
    except InputError as error:
        record.notes.append(str(error))
        return record.analysis
    seen = {tuple(window.steps) for window in stored}
    added = [window for window in analysis.windows if tuple(window.steps) not in seen]
    analysis.windows = sorted(stored + added, key=lambda window: window.steps)
    return analysis


def _analyze(names: list[str], progress: OnProgress | None) -> Analysis:
    from ...analysis.analyze import analyze  # Imports numpy, which a stored analysis can spare.

    return analyze(names, progress=progress)
