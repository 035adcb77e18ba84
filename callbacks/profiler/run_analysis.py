"""A run's analysis, which grows by a window at a time. This runs in the side process."""

import zlib

from ...analysis.analyze import analyze_summaries
from ...analysis.summary import RankSummary
from ...formats.analysis import Analysis
from ...reports.export.analysis_files import analysis_files
from ...reports.terminal.text import verdict_lines

# Only the newest windows are held, so that a week-long job's files stop growing.
_MOST_WINDOWS = 50
_MOST_BYTES = 50_000_000


def extend(
    so_far: bytes | None, summaries: list[bytes], export_types: tuple[str, ...]
) -> tuple[list[str], dict[str, bytes]]:
    """The new window's verdict, and the content of each analysis file with that window added."""
    analysis = analyze_summaries(
        [RankSummary.from_bytes(zlib.decompress(each)) for each in summaries]
    )
    verdict = [line for window in analysis.windows for line in verdict_lines(window)]
    if so_far is not None:
        room = min(_MOST_WINDOWS - 1, _MOST_BYTES // len(analysis.to_json()))
        analysis.windows[:0] = Analysis.from_json(so_far).windows[-room:] if room else []
    # Only the job's own process can be sure to reach the run folder, with its credentials.
    return verdict, analysis_files(analysis, export_types)
