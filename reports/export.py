"""Writes an analysis into a folder, in the kinds that were asked for."""

from __future__ import annotations

import os
from collections.abc import Collection

from ..analysis.results import Analysis
from ..runtime.arguments import one_of
from ..runtime.run_folder import RunFolder
from .database import database_bytes
from .rows import TABLES
from .spreadsheet import csv_bytes

EXPORT_TYPES = ("text", "db")


def write_analysis(
    analysis: Analysis,
    folder: RunFolder | str | os.PathLike[str],
    export_types: Collection[str] = ("text",),
) -> list[str]:
    """Write `analysis.json`, then the CSV files for "text" and `analysis.db` for "db".

    `analysis.json` is always written, since the report is drawn from it. Returns the files' names.
    """
    kinds = {one_of("export_type", kind, EXPORT_TYPES) for kind in export_types}
    target = folder if isinstance(folder, RunFolder) else RunFolder(folder)
    written = []

    def write(name: str, content: bytes) -> None:
        target.claim(name)
        target.write_bytes(name, content)
        written.append(name)

    write("analysis.json", analysis.to_json() + b"\n")
    if "text" in kinds:
        # Empty tables too: an earlier analysis's file must not pass for this one's.
        for table in TABLES:
            write(f"analysis-{table.name.replace('_', '-')}.csv", csv_bytes(table, analysis))
    if "db" in kinds:
        write("analysis.db", database_bytes(analysis))
    return written
