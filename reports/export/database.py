"""An analysis as an SQLite database. docs/analysis-formats.md describes the schema."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from ...formats.analysis import Analysis
from .rows import TABLES


def database_bytes(analysis: Analysis) -> bytes:
    """The content of `analysis.db`."""
    # SQLite needs a local disk: it can't write to a URL, and its locks fail on many shared disks.
    with tempfile.TemporaryDirectory(prefix="stepwatch-") as folder:
        path = Path(folder, "analysis.db")
        with closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA journal_mode = OFF")
            database.execute("PRAGMA synchronous = OFF")
            database.execute(f"PRAGMA user_version = {analysis.format:d}")
            database.execute("CREATE TABLE meta (format INTEGER)")
            database.execute("INSERT INTO meta VALUES (?)", [analysis.format])
            for table in TABLES:
                # Only our own names become SQL. Everything from a trace is a bound value.
                columns = [f"{name} {sql_type}" for name, sql_type in table.header().items()]
                database.execute(f"CREATE TABLE {table.name} ({', '.join(columns)})")
                insert = f"INSERT INTO {table.name} VALUES ({', '.join('?' * len(columns))})"
                database.executemany(insert, table.rows(analysis))
            database.commit()
        return path.read_bytes()
