"""This rank's process groups, and what gloo did in them during a window."""

import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ...analysis.hangs.dumps import Entry
from ...common.log import warn_once
from ...formats.trace import GroupMetadata
from ..profiling.pairing import GlooCalls, Issued
from .flight_recorder import GLOO, process_groups, recorded_entries

_CLOCK_SLACK_NS = 10**9


def describe_groups() -> list[GroupMetadata]:
    """Every group that this rank is in, for a trace's metadata."""
    return [
        GroupMetadata(
            name=group.group_name,
            description=getattr(group, "group_desc", None),
            backend=str(dist.get_backend(group)),
            rank=group.rank(),
            ranks=dist.get_process_group_ranks(group),
        )
        for group in process_groups()
    ]


class GlooWatch:
    """Follows gloo's calls from now on, for the groups and numbers that its events lack."""

    def __init__(self) -> None:
        self._since_ns = time.time_ns() - _CLOCK_SLACK_NS
        self._before = _call_counts()
        self._after: dict[str, int] = {}
        self._entries: list[Entry] = []
        self._untracked: list[str] = []

    def close(self) -> None:
        """Later calls are not the window's."""
        self._after = {
            name: count
            for name, count in _call_counts().items()
            if count != self._before.get(name, 0)
        }
        if self._after:
            self._entries = self._read()
        tracked = [entry.process_group[0] for entry in self._entries]
        self._untracked = [
            name
            for name, count in self._after.items()
            if count - self._before.get(name, 0) > tracked.count(name)
        ]

    def all_have_ended(self) -> bool:
        """Whether the recorder shows that. It knows nothing of sends and receives."""
        if self._untracked or not self._entries:
            return False
        return all(entry.retired for entry in self._read())

    def calls(self) -> GlooCalls:
        issued = [
            Issued(
                entry.process_group[0],
                entry.collective_seq_id,
                entry.profiling_name,
                sum(map(math.prod, entry.input_sizes)),
                entry.time_created_ns,
            )
            for entry in self._entries
            if entry.collective_seq_id is not None
        ]
        peer_group = self._untracked[0] if len(self._untracked) == 1 else None
        return GlooCalls(issued, _groups_of_workers() if issued else {}, peer_group)

    def _read(self) -> list[Entry]:
        return [
            entry
            for entry in recorded_entries(GLOO)
            if (name := entry.process_group[0]) in self._after
            and self._before.get(name, 0) < entry.op_id <= self._after[name]
            and entry.time_created_ns >= self._since_ns  # Names recur after a new init.
            and entry.profiling_name.startswith("gloo:")
        ]


def _gloo_backends() -> dict[str, Any]:
    backends = {}
    for group in process_groups():
        with suppress(RuntimeError, AttributeError):  # The group has no backend for the CPU.
            backend = group._get_backend(torch.device("cpu"))
            if backend.name() == "gloo":
                backends[group.group_name] = backend
    return backends


def _call_counts() -> dict[str, int]:
    try:
        return {
            name: backend._get_sequence_number_for_group()
            for name, backend in _gloo_backends().items()
        }
    except (RuntimeError, AttributeError):
        warn_once("this torch does not count gloo's calls, so their groups are inferred")
        return {}


def _groups_of_workers() -> dict[int, str]:
    """Each group starts its worker threads as it is made, so their ids come in the same order."""
    try:
        owners = [
            name
            for name, backend in _gloo_backends().items()
            for _ in range(backend.options._threads)
        ]
    except AttributeError:
        return {}
    workers = []
    for task in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):  # The thread has just ended.
            thread, found, fields = task.read_bytes().partition(b" (pt_gloo_runloop) ")
            if found:
                started = int(fields.split()[19])  # Ids wrap around.
                workers.append((started, int(thread)))
    if len(workers) != len(owners):
        return {}
    return {thread: name for (_, thread), name in zip(sorted(workers), owners, strict=True)}
