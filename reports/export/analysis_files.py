"""Writes an analysis into a folder, in the kinds that were asked for."""

from collections.abc import Collection

from ...common.arguments import one_of
from ...common.locations import Location
from ...formats.analysis import Analysis
from ...formats.run_folder import RunFolder
from ...runtime.profiling.settings import EXPORT_TYPES
from .database import database_bytes
from .rows import TABLES
from .spreadsheet import csv_bytes

_CSV_TABLES = {f"analysis-{table.name.replace('_', '-')}.csv": table for table in TABLES}
FILE_NAMES = ("analysis.json", *_CSV_TABLES, "analysis.db")


def write_analysis(
    analysis: Analysis, folder: RunFolder | Location, export_types: Collection[str] = ("text",)
) -> list[str]:
    """Write `analysis.json`, then the CSV files for "text" and `analysis.db` for "db".

    `analysis.json` is always written, since the report is drawn from it. Returns the files' names.
    """
    kinds = {one_of("export_type", kind, EXPORT_TYPES) for kind in export_types}
    target = folder if isinstance(folder, RunFolder) else RunFolder(folder)
    files = {"analysis.json": analysis.to_json() + b"\n"}
    if "text" in kinds:
        files |= {name: csv_bytes(table, analysis) for name, table in _CSV_TABLES.items()}
    if "db" in kinds:
        files["analysis.db"] = database_bytes(analysis)
    for name in FILE_NAMES:
        target.claim(name)
        if name in files:
            target.write_bytes(name, files[name])
        else:  # An earlier analysis's export must not pass for this one's.
            target.remove(name)
    return list(files)
