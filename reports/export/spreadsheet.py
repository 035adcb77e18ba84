"""One table of an analysis as CSV that is safe to open in a spreadsheet."""

import csv
import io

from ...common.formatting import printable
from ...formats.analysis import Analysis
from .rows import Cell, Table

_STARTS_A_FORMULA = ("=", "+", "-", "@")


def csv_bytes(table: Table, analysis: Analysis) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*table.header(), "format"])
    writer.writerows([*map(_as_text, row), analysis.format] for row in table.rows(analysis))
    return text.getvalue().encode()


def _as_text(cell: Cell) -> Cell:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(cell, str):
        return cell
    cell = printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(_STARTS_A_FORMULA) else cell
