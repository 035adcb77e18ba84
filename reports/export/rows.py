"""An analysis as flat tables. The CSV files and the SQLite database both hold exactly these.

Columns are listed by name, so that a new field of a result never changes the schema by accident.
"""

from collections.abc import Iterator
from functools import cache
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

import msgspec

from ...formats.analysis import Analysis, Window

Cell = int | float | str | None
_SQL_TYPES = {bool: "INTEGER", int: "INTEGER", float: "REAL"}
_hints = cache(get_type_hints)


class Table(NamedTuple):
    name: str
    records: str  # A dotted path from a window to its records. Empty for the window itself.
    columns: str  # Names of a record's fields, or `name=path` where the two differ.
    in_windows: bool = True  # False: `records` starts at the analysis.

    def paths(self) -> dict[str, str]:
        return {each.split("=")[0]: each.split("=")[-1] for each in self.columns.split()}

    def header(self) -> dict[str, str]:
        """Each column's name and SQL type."""
        shape = _type_at(Window if self.in_windows else Analysis, self.records)
        shape = get_args(shape)[0] if get_origin(shape) is list else shape
        types = {n: _SQL_TYPES.get(_type_at(shape, p), "TEXT") for n, p in self.paths().items()}
        return {"window_id": "INTEGER", **types} if self.in_windows else types

    def rows(self, analysis: Analysis) -> Iterator[list[Cell]]:
        paths = self.paths().values()
        for window_id, owner in enumerate(analysis.windows if self.in_windows else [analysis]):
            for record in (_value_at(owner, self.records) or []) if self.records else [owner]:
                cells = [_cell(_value_at(record, path)) for path in paths]
                yield [window_id, *cells] if self.in_windows else cells


def _value_at(value: Any, path: str) -> Any:
    for attribute in path.split("."):
        value = None if value is None else getattr(value, attribute)
    return value


def _type_at(shape: Any, path: str) -> Any:
    for attribute in filter(None, path.split(".")):
        shape = _hints(shape)[attribute]
        shape = get_args(shape)[0] if isinstance(shape, UnionType) else shape  # X of X | None
    return shape


def _cell(value: Cell | list[Any] | dict[str, Any]) -> Cell:
    if isinstance(value, list | dict):
        return msgspec.json.encode(value).decode()
    return int(value) if isinstance(value, bool) else value


_TIMES = """duration_us compute_us comm_us transfer_us wait_us overlap_us overlap_pct exposed_us
    exposed_transfer_us exposed_wait_us idle_us"""
_BANDWIDTH = "algorithm_gbps bus_gbps machine_pct"
_TRAFFIC = f"calls matched bytes comm_us transfer_us wait_us {_BANDWIDTH}"
_WINDOWS = """run_id steps backend device world_size transfer_is_upper_bound
    straggler=straggler.rank duration_us step_us caused_wait_us=straggler.caused_wait_us
    saving_us_per_step=verdict.saving_us_per_step saving_pct=verdict.saving_pct
    verdict=verdict.kind headline=verdict.headline evidence=verdict.evidence advice=verdict.advice
    missing_ranks warnings metadata cause=verdict.cause verdict_ranks=verdict.ranks
    inferred_kernels"""
_RANKS = f"""rank host collectives matched last_in bytes {_TIMES} caused_wait_us clock_offset_us
    shift_us source"""
# The column is group_name, as GROUP is a keyword of SQL.
_GROUPS = f"group_name=name description ranks size inferred late_rank slow {_TRAFFIC}"
_COLLECTIVES = f"""operation group_name=group step sequence ranks last_rank bytes start_us
    transfer_us wait_us longest_wait_us {_BANDWIDTH}"""

TABLES = (
    Table("windows", "", _WINDOWS),
    Table("ranks", "ranks", _RANKS),
    Table("steps", "step_results", f"step late_rank start_us {_TIMES}"),
    Table("rank_steps", "rank_steps", f"step rank collectives {_TIMES}"),
    Table("process_groups", "groups", _GROUPS),
    Table("operations", "operations", f"operation group_name=group {_TRAFFIC}"),
    Table("collectives", "collectives", _COLLECTIVES),
    Table("waits", "waits", "waiter cause wait_us direct_us"),
    Table("links", "links", "source target kind bytes slow gbps transport"),
    Table("straggler_activities", "straggler.doing", "name time_us"),
    Table("unreadable", "unreadable", "path reason", in_windows=False),
)
