"""Writes an analysis into a folder, in the kinds that were asked for."""

from collections.abc import Collection

from ...formats.analysis import Analysis
from ...formats.run_folder import RunFolder
from .database import database_bytes
from .rows import TABLES
from .spreadsheet import csv_bytes

_CSV_TABLES = {f"analysis-{table.name.replace('_', '-')}.csv": table for table in TABLES}


def analysis_files(analysis: Analysis, export_types: Collection[str]) -> dict[str, bytes]:
    """`analysis.json`, from which the report is drawn; CSV for "text"; `analysis.db` for "db"."""
    files = {"analysis.json": analysis.to_json() + b"\n"}
    if "text" in export_types:
        files |= {name: csv_bytes(table, analysis) for name, table in _CSV_TABLES.items()}
    if "db" in export_types:
        files["analysis.db"] = database_bytes(analysis)
    return files


def store_analysis(files: dict[str, bytes], folder: RunFolder) -> None:
    for name in ("analysis.json", *_CSV_TABLES, "analysis.db"):
        folder.claim(name)
        if name in files:
            folder.write_bytes(name, files[name])
        else:  # An earlier analysis's export must not pass for this one's.
            folder.remove(name)
