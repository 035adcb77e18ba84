"""Locks that a forked child, such as a loader's worker, never inherits in a held state."""

import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

_Lock = TypeVar("_Lock")
_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe(lock: _Lock) -> _Lock:
    """Have a Lock, RLock or Condition be free in every forked child."""
    _locks.add(lock)
    return lock


def at_fork(**handlers: Callable[[], object]) -> None:
    """`os.register_at_fork`, on the systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


def _free_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # What the standard library does with its own locks.


at_fork(after_in_child=_free_locks)
