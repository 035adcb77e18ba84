"""What the terminal reports share: a console, tables and cells that treat names as plain text."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...common.formatting import printable

Cell = str | Text
Rows = Iterable[Sequence[Cell]]
# Nothing is wrapped or cut in a pipe or a file.
UNBOUNDED_WIDTH = 10_000
# A large job gets its most telling rows. The JSON holds all of them.
MOST_ROWS = 16
MOST_MATRIX_RANKS = 8


def plain(cell: Cell, style: str = "") -> Text:
    return cell if isinstance(cell, Text) else Text(printable(cell), style)


def flagged(text: str, stands_out: bool) -> Text:
    """Marked with a star as well as a colour, which a pipe would lose."""
    return plain(f"*{text}", "bold red") if stands_out else plain(text)


def known(value: float | None, show: Callable[[float], str] = str) -> str:
    return "-" if value is None else show(value)


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


class Terminal(Console):
    def __init__(self) -> None:
        width = None if sys.stdout.isatty() else UNBOUNDED_WIDTH
        super().__init__(width=width, markup=False, emoji=False, highlight=False)

    def say(self, text: str, style: str = "") -> None:
        # The terminal wraps the text, so that a copied line stays one line.
        self.print(plain(text, style), soft_wrap=True)

    def table(
        self, title: str, header: Sequence[str], rows: Rows, *, names: int = 0, note: str = ""
    ) -> None:
        """The first `names` columns hold words, and the rest figures. No rows, no table."""
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for at, name in enumerate(header):
            table.add_column(
                plain(name), justify="left" if at < names else "right", overflow="fold"
            )
        for row in rows:
            table.add_row(*map(plain, row))
        if table.row_count:
            roomy = self.options.update_width(UNBOUNDED_WIDTH)
            if self.measure(table, options=roomy).maximum > self.width:
                table.padding = 0
            self.print()
            self.say(title, "bold")
            self.print(table)
            if note:
                self.say(note, "dim")

    def matrix(self, title: str, cells: Mapping[tuple[int, int], Cell], note: str = "") -> None:
        """A rank-by-rank table of `cells`, whose keys are (row, column)."""
        ranks = sorted({rank for pair in cells for rank in pair})
        rows = ([f"rank {row}", *(cells.get((row, to), "") for to in ranks)] for row in ranks)
        self.table(title, ["", *map(str, ranks)], rows, names=1, note=note)


def shown_of(shown: int, total: int, which: str) -> str:
    """The note under a table that was cut short."""
    return f"Showing {shown} of {total:,}: {which}." if shown < total else ""
