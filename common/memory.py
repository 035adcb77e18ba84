"""A process's memory, and the limit that it will run into: its cgroup's, or else its host's."""

import functools
import multiprocessing.process
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


class MemoryLimit(NamedTuple):
    """In bytes, for all the processes that share the limit. File caches do not count as used."""

    used: int
    limit: int

    @property
    def free(self) -> int:
        return max(self.limit - self.used, 0)


class _CgroupFiles(NamedTuple):
    limit: str
    used: str
    caches: tuple[str, ...]


_VERSION_1 = _CgroupFiles(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_VERSION_2 = _CgroupFiles("memory.max", "memory.current", ("active_file", "inactive_file"))


def own_bytes(pid: int) -> int:
    """Without mapped files, which grow as a data set is read and are given back at need.

    Raises psutil.Error for a process that is gone.
    """
    memory = psutil.Process(pid).memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


class RankMemory:
    """This process's own bytes, and what its loader workers have gained since they were first seen.

    A forked worker begins with its parent's pages, which must not count twice.
    """

    def __init__(self) -> None:
        self._at_first: dict[int, int] = {}

    def read(self) -> int:
        now = {}
        # `active_children` would reap the job's processes from our thread.
        for child in list(multiprocessing.process._children):  # type: ignore[attr-defined]
            with suppress(psutil.Error, ValueError):  # It has ended, or has been closed.
                now[child.pid] = own_bytes(child.pid)
        self._at_first = {pid: self._at_first.get(pid, used) for pid, used in now.items()}
        gained = sum(max(used - self._at_first[pid], 0) for pid, used in now.items())
        return own_bytes(os.getpid()) + gained


def memory_limit(pid: int) -> MemoryLimit:
    """The one with the least room. It can still be asked after a process has gone."""
    host = psutil.virtual_memory()
    limits = [MemoryLimit(host.total - host.available, host.total)]
    for folder, files in _cgroups_of(pid):
        with suppress(OSError, ValueError):  # Version 2 writes "max" for no limit.
            if (limit := int((folder / files.limit).read_text())) < host.total:
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = sum(int(counts.get(name, 0)) for name in files.caches)
                limits.append(MemoryLimit(int((folder / files.used).read_text()) - cached, limit))
    return min(limits, key=lambda each: each.free)


@functools.cache
def _cgroups_of(pid: int) -> list[tuple[Path, _CgroupFiles]]:
    try:
        return list(_cgroups_in(Path(f"/proc/{pid}/cgroup").read_text()))
    except OSError:
        return []


def _cgroups_in(table: str) -> Iterator[tuple[Path, _CgroupFiles]]:
    """SLURM sets the limit on a parent group, and a container sees its own group as the root."""
    for line in table.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, files = (_CGROUPS / "memory", _VERSION_1) if controllers else (_CGROUPS, _VERSION_2)
        own = Path(path.lstrip("/"))
        folders = (root / each for each in (own, *own.parents))
        yield from ((folder, files) for folder in folders if (folder / files.limit).exists())
