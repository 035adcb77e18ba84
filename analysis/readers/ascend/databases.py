"""The export type `db`. Each function adds one SQLite file to the recording."""

import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from ..kineto.arguments import count, label
from ..source import is_url, open_stored
from .recording import (
    CALL_NAME,
    HcclCall,
    MatrixCell,
    Recording,
    StepTotals,
    group_id,
    nanoseconds,
    step_number,
)
from .text_files import says_what_the_host_does

Select = Callable[[str, str], Iterable[Any]]
_OPERATOR = 50001  # In PYTORCH_API, as opposed to a Python function or the launch queue.


def add_analysis(recording: Recording, path: str) -> None:
    """`analysis.db` repeats the communication files and the steps' totals, in their units."""
    with _opened(path) as select:
        calls = []
        columns = "hccl_op_name, group_name, start_timestamp, elapse_time, step"
        for name, group, began, lasted, step in select(columns, "CommAnalyzerTime"):
            if began and not name.startswith("Total"):
                start, length = nanoseconds(began), nanoseconds(lasted * 1000)
                calls.append(HcclCall(name, start, start + length, _id(group), step_number(step)))
        recording.calls.append(calls)
        columns = "hccl_op_name, group_name, src_rank, dst_rank, transport_type, transit_size"
        recording.matrix = recording.matrix or [
            MatrixCell(name, _id(group) or "", int(source), int(target), str(how), size, time)
            for name, group, source, target, how, size, time in select(
                f"{columns} + 0.0, transit_time + 0.0", "CommAnalyzerMatrix"
            )
        ]
        columns = "step, computing, overlapped, communication_not_overlapped, free"
        for step, *times in select(columns, "StepTraceTime"):
            computing, overlapped, exposed, free = (nanoseconds(time) / 1000 for time in times)
            totals = StepTotals(computing, overlapped, computing + exposed + free)
            recording.totals.setdefault(step_number(step), totals)


def add_profile(recording: Recording, path: str) -> None:
    """The profiler's own database has every task, in nanoseconds, with its names in one table."""
    with _opened(path) as select:
        names = dict(select("id, value", "STRING_IDS"))
        for (rank,) in select("rankId", "RANK_DEVICE_MAP"):
            recording.name_rank(rank)
        for (host,) in select("hostName", "HOST_INFO"):
            recording.host_name = label(host)
        for key, value in select("name, value", "META_DATA"):
            with suppress(msgspec.DecodeError):  # Only some of the values are JSON.
                recording.add_metadata({key: msgspec.json.decode(str(value))})

        types = dict(select("id, name", "ENUM_HCCL_DATA_TYPE"))
        columns = "opName, startNs, endNs, groupName, count, dataType"
        calls = [
            HcclCall(names[name], start, end, _id(names.get(group)), None, count(n), types.get(of))
            for name, start, end, group, n, of in select(columns, "COMMUNICATION_OP")
        ]
        recording.calls.append(calls)
        tasks = "COMPUTE_TASK_INFO JOIN TASK USING (globalTaskId)"
        computes = cache(lambda name: not (CALL_NAME.search(name) or name.endswith("AicpuKernel")))
        for name, start, end in select("name, startNs, endNs", tasks):
            if computes(names[name]):
                recording.kernels.add(names[name], start, end)

        for step, start, end in select("id, startNs, endNs", "STEP_TIME"):
            if start and end:
                recording.host.add(f"ProfilerStep#{step}", start, end)
        is_kept = cache(says_what_the_host_does)
        for name, start, end in select(
            "name, startNs, endNs", f"PYTORCH_API WHERE type = {_OPERATOR}"
        ):
            if is_kept(names[name]):
                recording.host.add(names[name], int(start), int(end))


def _id(group: Any) -> str | None:
    name = label(group)
    return name and group_id(name)


@contextmanager
def _opened(path: str) -> Iterator[Select]:
    """Gives `select(columns, table)`. Which tables there are depends on the profiler's level."""
    with ExitStack() as stack:
        local = Path(path)
        if is_url(path):
            local = Path(stack.enter_context(tempfile.TemporaryDirectory("-stepwatch")), "copy.db")
            with open_stored(path) as stored, local.open("wb") as copy:
                shutil.copyfileobj(stored, copy)
        # Without `immutable`, SQLite would make files beside it, in a folder that may be read-only.
        address = f"{local.absolute().as_uri()}?immutable=1"
        database = stack.enter_context(closing(sqlite3.connect(address, uri=True)))
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}

        def select(columns: str, table: str) -> Iterable[Any]:
            found = table.partition(" ")[0] in tables
            return database.execute(f"SELECT {columns} FROM {table}") if found else ()

        yield select
