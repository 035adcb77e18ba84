"""A run's analysis, which grows by a window at a time. The work is done in a side process."""

from __future__ import annotations

import tempfile
from pathlib import Path

from ...analysis.analyze import analyze_summaries
from ...analysis.summary import RankSummary
from ...common.guard import shielded
from ...formats.analysis import Analysis
from ...formats.run_folder import RunFolder
from ...reports.export.analysis_files import write_analysis
from ...reports.terminal.text import verdict_lines
from ...runtime.run.helper import Helper

_MOST_WINDOWS = 50
_MOST_BYTES = 50_000_000


class RunAnalysis:
    """Holds the newest windows only, so a week-long job's files stop growing."""

    def __init__(self, folder: RunFolder, export_types: tuple[str, ...]) -> None:
        self._folder = folder
        self._export_types = export_types
        self._side = Helper.share()
        self._so_far: bytes | None = None

    def add(self, summaries: list[bytes]) -> tuple[list[str], bool]:
        """Analyse one window. Returns its verdict, and whether the run folder now has it."""
        verdict, files = self._side.call(extend, self._so_far, summaries, self._export_types)
        self._so_far = files["analysis.json"]
        stored = False
        with shielded(f"writing to {self._folder.location}"):
            for name, content in files.items():
                self._folder.claim(name)
                self._folder.write_bytes(name, content)
            stored = True
        return verdict, stored

    def rest(self) -> None:
        self._side.rest()

    def close(self) -> None:
        self._side.release()


def extend(
    so_far: bytes | None, summaries: list[bytes], export_types: tuple[str, ...]
) -> tuple[list[str], dict[str, bytes]]:
    """The new window's verdict, and the content of each analysis file with that window added."""
    analysis = analyze_summaries([RankSummary.from_bytes(each) for each in summaries])
    verdict = [line for window in analysis.windows for line in verdict_lines(window)]
    if so_far is not None:
        room = min(_MOST_WINDOWS - 1, _MOST_BYTES // len(analysis.to_json()))
        analysis.windows[:0] = Analysis.from_json(so_far).windows[-room:] if room else []
    # Only the job's own process can be sure to reach the run folder, with its credentials.
    with tempfile.TemporaryDirectory(prefix="stepwatch-") as scratch:
        names = write_analysis(analysis, scratch, export_types)
        return verdict, {name: Path(scratch, name).read_bytes() for name in names}
