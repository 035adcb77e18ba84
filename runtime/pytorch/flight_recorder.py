"""torch's private record of the last collectives that this process issued."""

import sys
from typing import NamedTuple

import msgspec

from ...common.log import warn_once

GLOO, NCCL = "_dump_fr_trace_json", "_dump_nccl_trace_json"


class Entry(msgspec.Struct):
    """One collective. Its `state` is not to be trusted; `retired` is."""

    profiling_name: str = ""
    process_group: tuple[str, ...] = ("",)  # Its name and its description.
    collective_seq_id: int | None = None  # Equal on all ranks.
    op_id: int = 0  # Also counts this rank's sends and receives.
    input_sizes: tuple[tuple[int, ...], ...] = ()
    time_created_ns: int = 0
    retired: bool = True


class _Dump(msgspec.Struct):
    entries: list[Entry] = []


def recorded_entries(*recorders: str) -> list[Entry]:
    """Empty where torch lacks the recorder, or it is off. Holds the GIL for up to tens of ms."""
    c10d = sys.modules["torch"]._C._distributed_c10d
    dumps = (getattr(c10d, name)() for name in recorders if hasattr(c10d, name))
    try:
        return [entry for dump in dumps for entry in msgspec.json.decode(dump, type=_Dump).entries]
    except (msgspec.DecodeError, RuntimeError) as error:
        warn_once(f"cannot read torch's flight recorder ({error}); collectives are inferred")
        return []


class Pending(NamedTuple):
    """A group whose last completed collective is not the last that was enqueued."""

    recorder: str
    enqueued: int
    completed: int


class _GroupStatus(msgspec.Struct):
    last_enqueued_collective: int = -1
    last_completed_collective: int = -1


class _Status(msgspec.Struct):
    pg_status: dict[str, _GroupStatus] = {}


def pending_collectives() -> list[Pending] | None:
    """None if no recorder tells. Unlike a full dump, it takes microseconds and asks no device.

    Gloo's workers can finish out of order, so there a group can look pending when it is not.
    """
    c10d = getattr(getattr(sys.modules.get("torch"), "_C", None), "_distributed_c10d", None)
    groups = [
        Pending(name, group.last_enqueued_collective, group.last_completed_collective)
        for name in (NCCL, GLOO)
        if hasattr(c10d, name)
        for group in msgspec.json.decode(
            getattr(c10d, name)(includeCollectives=False), type=_Status, strict=False
        ).pg_status.values()
    ]
    return [group for group in groups if group.enqueued > group.completed] if groups else None
