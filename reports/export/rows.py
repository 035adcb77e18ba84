"""An analysis as flat tables. The CSV files and the SQLite database both hold exactly these.

Columns are listed by name, so that a new field of a result never changes the schema by accident.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from ...formats.analysis import Analysis, Window

Cell = int | float | str | None


@dataclass(frozen=True)
class Column:
    name: str
    sql_type: str
    # Dotted attributes of the record, where they differ from the column's name.
    path: str = ""

    def read(self, record: Any) -> Cell:
        value = record
        for attribute in (self.path or self.name).split("."):
            value = None if value is None else getattr(value, attribute)
        if isinstance(value, (list, dict)):
            return msgspec.json.encode(value).decode()
        if isinstance(value, bool):
            return int(value)
        cell: Cell = value
        return cell


@dataclass(frozen=True)
class Table:
    name: str
    columns: tuple[Column, ...]
    # A window's records. None: the table is the analysis's list of unreadable files.
    records: Callable[[Window], Iterable[object]] | None

    @property
    def header(self) -> tuple[Column, ...]:
        return (Column("window_id", "INTEGER"), *self.columns) if self.records else self.columns

    def rows(self, analysis: Analysis) -> Iterator[list[Cell]]:
        if self.records is None:
            for file in analysis.unreadable:
                yield [column.read(file) for column in self.columns]
            return
        for window_id, window in enumerate(analysis.windows):
            for record in self.records(window):
                yield [window_id, *(column.read(record) for column in self.columns)]


def _columns(sql_type: str, *names: str, **paths: str) -> tuple[Column, ...]:
    plain = (Column(name, sql_type) for name in names)
    return (*plain, *(Column(name, sql_type, path) for name, path in paths.items()))


def _integer(*names: str, **paths: str) -> tuple[Column, ...]:
    return _columns("INTEGER", *names, **paths)


def _real(*names: str, **paths: str) -> tuple[Column, ...]:
    return _columns("REAL", *names, **paths)


def _text(*names: str, **paths: str) -> tuple[Column, ...]:
    return _columns("TEXT", *names, **paths)


_TIMES = (
    *_real("duration_us", "compute_us", "comm_us", "transfer_us", "wait_us"),
    *_real("overlap_us", "overlap_pct", "exposed_us", "exposed_transfer_us", "exposed_wait_us"),
    *_real("idle_us"),
)
_BANDWIDTH = _real("algorithm_gbps", "bus_gbps", "machine_pct")
_TRAFFIC = (
    *_integer("calls", "matched", "bytes"),
    *_real("comm_us", "transfer_us", "wait_us"),
    *_BANDWIDTH,
)
# GROUP is a keyword of SQL.
_GROUP = _text(group_name="group")

_WINDOWS = (
    *_text("run_id", "steps", "backend", "device"),
    *_integer("world_size", "transfer_is_upper_bound", straggler="straggler.rank"),
    *_real("duration_us", "step_us", caused_wait_us="straggler.caused_wait_us"),
    *_real(saving_us_per_step="verdict.saving_us_per_step", saving_pct="verdict.saving_pct"),
    *_text(verdict="verdict.kind", headline="verdict.headline"),
    *_text(evidence="verdict.evidence", advice="verdict.advice"),
    *_text("missing_ranks", "warnings", "metadata"),
)
_RANKS = (
    *_integer("rank"),
    *_text("host"),
    *_integer("collectives", "matched", "last_in", "bytes"),
    *_TIMES,
    *_real("caused_wait_us", "clock_offset_us", "shift_us"),
    *_text("source"),
)
_GROUPS = (
    *_text(group_name="name"),
    *_text("description", "ranks"),
    *_integer("size", "inferred", "late_rank", "slow"),
    *_TRAFFIC,
)
_COLLECTIVES = (
    *_text("operation"),
    *_GROUP,
    *_integer("step", "sequence", "ranks", "last_rank", "bytes"),
    *_real("start_us", "transfer_us", "wait_us", "longest_wait_us"),
    *_BANDWIDTH,
)
_STEPS = (*_integer("step", "late_rank"), *_real("start_us"), *_TIMES)
_RANK_STEPS = (*_integer("step", "rank", "collectives"), *_TIMES)
_WAITS = (*_integer("waiter", "cause"), *_real("wait_us", "direct_us"))
_LINKS = (*_integer("source", "target"), *_text("kind"), *_integer("bytes", "slow"), *_real("gbps"))

TABLES = (
    Table("windows", _WINDOWS, lambda window: [window]),
    Table("ranks", _RANKS, lambda window: window.ranks),
    Table("steps", _STEPS, lambda window: window.step_results),
    Table("rank_steps", _RANK_STEPS, lambda window: window.rank_steps),
    Table("process_groups", _GROUPS, lambda window: window.groups),
    Table("operations", (*_text("operation"), *_GROUP, *_TRAFFIC), lambda w: w.operations),
    Table("collectives", _COLLECTIVES, lambda window: window.collectives),
    Table("waits", _WAITS, lambda window: window.waits),
    Table("links", _LINKS, lambda window: window.links),
    Table(
        "straggler_activities",
        (*_text("name"), *_real("time_us")),
        lambda window: window.straggler.doing if window.straggler else [],
    ),
    Table("unreadable", _text("path", "reason"), None),
)
