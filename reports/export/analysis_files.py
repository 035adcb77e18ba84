"""Writes an analysis into a folder, in the kinds that were asked for."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from functools import partial

from ...common.arguments import one_of
from ...formats.analysis import Analysis
from ...formats.run_folder import RunFolder
from ...runtime.profiling.settings import EXPORT_TYPES
from .database import database_bytes
from .rows import TABLES
from .spreadsheet import csv_bytes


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
    files: dict[str, Callable[[Analysis], bytes] | None] = {"analysis.json": _json_bytes}
    for table in TABLES:
        files[_csv_name(table.name)] = partial(csv_bytes, table) if "text" in kinds else None
    files["analysis.db"] = database_bytes if "db" in kinds else None
    for name, content in files.items():
        # Also the kinds not asked for: an earlier run's file must not pass for this one's.
        target.claim(name)
        if content:
            target.write_bytes(name, content(analysis))
    return [name for name, content in files.items() if content]


def results_in(location: str) -> list[str]:
    """The exports that a folder holds."""
    ours = {"analysis.db", *(_csv_name(table.name) for table in TABLES)}
    return [name for name in RunFolder(location).names() if name in ours]


def _csv_name(table: str) -> str:
    return f"analysis-{table.replace('_', '-')}.csv"


def _json_bytes(analysis: Analysis) -> bytes:
    return analysis.to_json() + b"\n"


def file_names() -> list[str]:
    """Of every kind of export."""
    return ["analysis.json", "analysis.db", *(_csv_name(table.name) for table in TABLES)]
