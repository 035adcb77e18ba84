"""What the terminal reports share: a console, tables and cells that treat names as plain text."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...common.formatting import printable

Cell = str | Text
Rows = Iterable[Sequence[Cell]]
UNKNOWN = "-"
# Nothing is wrapped or cut in a pipe or a file.
UNBOUNDED_WIDTH = 10_000
# A large job gets its most telling rows. The JSON holds all of them.
MOST_ROWS = 16
MOST_MATRIX_RANKS = 8


def open_console() -> Console:
    width = None if sys.stdout.isatty() else UNBOUNDED_WIDTH
    return Console(width=width, markup=False, emoji=False, highlight=False)


def plain(cell: Cell, style: str = "") -> Text:
    return cell if isinstance(cell, Text) else Text(printable(cell), style)


def flagged(text: str, stands_out: bool) -> Text:
    """Marked with a star as well as a colour, which a pipe would lose."""
    return plain(f"*{text}", "bold red") if stands_out else plain(text)


def known(value: float | None, show: Callable[[float], str] = str) -> str:
    return UNKNOWN if value is None else show(value)


def percent(value: float) -> str:
    return f"{value:.0f}%" if value >= 9.95 else f"{value:.1f}%"


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def print_line(console: Console, text: str, style: str = "") -> None:
    # The terminal wraps it, so that a copied line stays one line.
    console.print(plain(text, style), soft_wrap=True)


def print_table(
    console: Console,
    title: str,
    header: Sequence[str],
    rows: Rows,
    *,
    names: int = 0,
    note: str = "",
) -> None:
    """The first `names` columns hold words, and the rest figures. No rows, no table."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for place, name in enumerate(header):
        table.add_column(plain(name), justify="left" if place < names else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    if table.row_count:
        roomy = console.options.update_width(UNBOUNDED_WIDTH)
        if console.measure(table, options=roomy).maximum > console.width:
            table.padding = 0
        console.print()
        print_line(console, title, "bold")
        console.print(table)
        if note:
            print_line(console, note, "dim")


def print_matrix(
    console: Console, title: str, cells: Mapping[tuple[int, int], Cell], note: str = ""
) -> None:
    """A rank-by-rank table of `cells`, whose keys are (row, column)."""
    ranks = sorted({rank for pair in cells for rank in pair})
    rows = ([f"rank {row}", *(cells.get((row, column), "") for column in ranks)] for row in ranks)
    print_table(console, title, ["", *map(str, ranks)], rows, names=1, note=note)


def shown_of(shown: int, total: int, which: str) -> str:
    """The note under a table that was cut short."""
    return f"Showing {shown} of {total:,}: {which}." if shown < total else ""
