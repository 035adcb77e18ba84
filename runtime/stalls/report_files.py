"""A stall's report in the run folder."""

import functools
from dataclasses import replace

from ...analysis.hangs.report import whole_text
from ...formats.run_folder import RunFolder
from ...formats.stall_report import StallReport
from .stacks import with_source


def add_source(report: StallReport) -> StallReport:
    """Fill in each frame's line of code. This reads files, which can block."""
    fill = functools.cache(with_source)
    return replace(
        report,
        ranks=tuple(
            replace(rank, line=fill(rank.line)) if rank.line else rank for rank in report.ranks
        ),
        stacks=tuple(
            replace(stack, frames=tuple(map(fill, stack.frames))) for stack in report.stacks
        ),
    )


def write_report(folder: RunFolder, stem: str, report: StallReport) -> None:
    """As JSON, with a twin for reading."""
    folder.write_json(f"{stem}.json", vars(report))
    folder.write_bytes(f"{stem}.txt", whole_text(report).encode(errors="replace"))
