"""The key `stepwatch` that our profiler adds to each trace."""

from contextlib import suppress
from typing import Any

import msgspec

from .version import FORMAT


class GroupMetadata(msgspec.Struct, kw_only=True):
    """A process group of the rank that wrote the trace."""

    name: str
    description: str | None = None
    backend: str | None = None
    rank: int | None = None  # The writer's place in the group.
    ranks: list[int] = []


class GlooLabel(msgspec.Struct, gc=False):
    """What torch leaves out of the `gloo:*` event whose `External id` is `id`."""

    id: int
    group: str | None = None
    seq: int | None = None  # None for a send or receive.


class TraceMetadata(msgspec.Struct, kw_only=True):
    """docs/profiler.md describes each key."""

    format: int = FORMAT
    rank: int | None = None  # It comes early: HolisticTraceAnalysis takes the first "rank" it sees.
    world_size: int | None = None
    run_id: str | None = None
    window: str | None = None
    steps: list[int] = []
    planned_steps: int | None = None
    partial: bool = False
    reason: str | None = None
    host: str | None = None
    pid: int | None = None
    worker_name: str | None = None
    time: float | None = None
    pause_seconds: float | None = None
    versions: dict[str, str] = {}
    settings: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    groups: list[GroupMetadata] = []
    collectives: list[GlooLabel] = []


def read_metadata(stored: dict[str, Any]) -> TraceMetadata:
    """A key that is damaged costs only itself."""
    found = TraceMetadata()
    for key in stored.keys() & set(found.__struct_fields__):
        with suppress(msgspec.ValidationError):
            alone = msgspec.convert({key: stored[key]}, TraceMetadata, strict=False)
            setattr(found, key, getattr(alone, key))
    return found
