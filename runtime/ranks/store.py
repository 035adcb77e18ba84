"""Connections to torch.distributed's key-value store, through which the ranks talk."""

import sys
from datetime import timedelta
from typing import Any

from ...common.log import warn_once

_TIMEOUT = timedelta(seconds=10)


class Store:
    """One thread's connection. With the store's host frozen, any call can block for ever."""

    def __init__(self, raw: Any, prefix: str) -> None:
        self.raw = raw
        self.prefix = prefix

    def set(self, key: str, value: bytes) -> None:
        self.raw.set(self.prefix + key, value)

    def get(self, key: str) -> bytes | None:
        """None for a missing key, on which torch's own `get` would block."""
        full = self.prefix + key
        return bytes(self.raw.get(full)) if self.raw.check([full]) else None

    def get_many(self, keys: list[str]) -> list[bytes | None]:
        """Two round trips when every key is there; the missing ones are found by halving."""
        full = [self.prefix + key for key in keys]
        if not full:
            return []
        if self.raw.check(full):
            return [bytes(value) for value in self.raw.multi_get(full)]
        if len(keys) == 1:
            return [None]
        middle = len(keys) // 2
        return self.get_many(keys[:middle]) + self.get_many(keys[middle:])

    def add(self, key: str, amount: int) -> int:
        """Raise a counter that starts at 0, and return it. Adding 0 reads it."""
        return int(self.raw.add(self.prefix + key, amount))

    def set_if_absent(self, key: str, value: bytes) -> bytes:
        """The value that holds afterwards: that of whoever came first."""
        return bytes(self.raw.compare_set(self.prefix + key, b"", value))

    def delete(self, key: str) -> None:
        self.raw.delete_key(self.prefix + key)


def rank_and_world_size() -> tuple[int, int]:
    """This process's place in the default group, without importing torch if the job has not."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return 0, 1
    return dist.get_rank(), dist.get_world_size()


def default_store() -> Any:
    """The default group's store, or None."""
    if rank_and_world_size()[1] == 1:
        return None
    find = getattr(sys.modules["torch.distributed"].distributed_c10d, "_get_default_store", None)
    if find is None:
        warn_once("this torch does not give access to its store, so each rank is watched alone")
        return None
    return find()


def own_connection(shared: Any) -> Any:
    """A connection of our own, since a call on the shared one holds up the job's calls."""
    dist = sys.modules["torch.distributed"]
    if hasattr(shared, "clone"):
        raw = shared.clone()
        raw.set_timeout(_TIMEOUT)
        return raw
    inner = shared  # Older torch has no clone(): dial the same server again.
    while isinstance(inner, dist.PrefixStore):
        inner = inner.underlying_store
    if isinstance(inner, dist.TCPStore):
        return dist.TCPStore(inner.host, inner.port, timeout=_TIMEOUT)
    return shared
