"""The five moments that DDP's reducer records in a step, and what follows from them."""

from collections.abc import Mapping
from typing import Any

from ...formats.events import Communication

_MOMENTS = (
    "forward_compute_time_start",
    "backward_compute_time_start",
    "backward_compute_time_end",
    "backward_comm_time_start",
    "backward_comm_time_end",
)


def from_reducer(record: Mapping[str, Any], on_host: bool) -> Communication | None:
    """Read DDP's logging data. None if it holds no moment yet."""
    stamps = [stamp if (stamp := record.get(key, -1)) > 0 else None for key in _MOMENTS]
    origin = next((stamp for stamp in stamps if stamp is not None), None)
    if origin is None:
        return None
    # The reducer keeps a moment of an earlier step when this one did not reach it.
    forward, compute_start, compute_end, comm_start, comm_end = (
        None if stamp is None or stamp < origin else (stamp - origin) / 1e9 for stamp in stamps
    )
    comm = overlap = None
    if comm_start is not None and comm_end is not None:
        comm = comm_end - comm_start
        if compute_start is not None and compute_end is not None:
            overlap = max(min(compute_end, comm_end) - max(compute_start, comm_start), 0.0)
    if not on_host:  # There the moments are launches; the reducer's own events give durations.
        comm = _seconds(record, "backward_comm_time") if comm is not None else None
        overlap = _seconds(record, "backward_compute_comm_overlap_time")
    if comm is None or overlap is None:
        overlap = exposed = None
    else:
        exposed = max(comm - overlap, 0.0)
    return Communication(
        forward, compute_start, compute_end, comm_start, comm_end, comm, overlap, exposed
    )


def _seconds(record: Mapping[str, Any], key: str) -> float | None:
    return float(record[key]) / 1e9 if record.get(key, -1) >= 0 else None
