"""The keys in torch.distributed's store through which ranks settle a stall.

A healthy rank makes at most three small calls per poll, whatever the size of the job.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from ..ranks.store import Store
from .processes import Process
from .snapshot import Snapshot

_KEYS_PER_CALL = 256


class Counters(NamedTuple):
    """What every rank reads at every poll. Each field is one key."""

    inquiry: int = 0  # The number of the latest call for every rank's stacks.
    stalled: int = 0  # Ranks that are past their limit now.
    pulse: int = 0  # Rises while any rank moves, or works within its own limit.
    busy: int = 0  # Ranks inside work of ours, which can keep them from pulsing.
    working: int = 0  # Ranks that stand still, but show work.
    blocked: int = 0  # Ranks that have waited in one collective for stall_seconds.
    deadlock: int = 0  # The latest inquiry that proved one.
    abort: int = 0  # Once the job is to end: how many ranks can still hear that.
    host_left: int = 0  # The store's own process is about to exit.


class Board:
    """One thread's view of those keys."""

    def __init__(self, store: Store, rank: int) -> None:
        self._store = store
        self._rank = rank
        self._counter_keys = [store.prefix + name for name in Counters._fields]
        self._shares: dict[str, int] = {}

    def join(self) -> None:
        for name in Counters._fields:
            self._store.add(name, 0)  # Reading a key that is missing would block.

    def reconnect(self, store: Store) -> None:
        self._store = store

    def read(self) -> Counters:
        return Counters(*map(int, self._store.raw.multi_get(self._counter_keys)))

    def count(self, name: str, amount: int = 0) -> int:
        return self._store.add(name, amount)

    def count_me(self, name: str, counted: bool) -> None:
        """Be one of the ranks that `name` counts, or cease to be."""
        change = counted - self._shares.get(name, 0)
        if change:
            self._shares[name] = counted
            self._store.add(name, change)

    def is_first(self, name: str) -> bool:
        """True for one rank only."""
        return self._store.add(name, 1) == 1

    def post_status(self, snapshot: Snapshot) -> None:
        self._store.set(f"status/{self._rank}", snapshot.to_bytes())

    def statuses(self, ranks: Sequence[int]) -> dict[int, Snapshot]:
        return self._snapshots("status", ranks)

    def answer(self, inquiry: int, snapshot: Snapshot, is_final: bool = False) -> None:
        self._store.set(f"answer/{inquiry}/{self._rank}", snapshot.to_bytes())
        self._store.add(f"answers/{inquiry}", int(is_final))

    def answers(self, inquiry: int, ranks: Sequence[int]) -> dict[int, Snapshot]:
        return self._snapshots(f"answer/{inquiry}", ranks)

    def forget_answer(self, inquiry: int) -> None:
        self._store.delete(f"answer/{inquiry}/{self._rank}")

    def order_abort(self, listeners: int, deaf: Sequence[Process]) -> None:
        self._store.set("deaf", msgspec.json.encode(deaf))
        self._store.add("abort", listeners)

    def deaf_processes(self) -> list[Process]:
        """The ranks that cannot hear the order to abort, for their neighbours to end."""
        return msgspec.json.decode(self._store.get("deaf") or b"[]", type=list[Process])

    def _snapshots(self, folder: str, ranks: Sequence[int]) -> dict[int, Snapshot]:
        found = {}
        for start in range(0, len(ranks), _KEYS_PER_CALL):
            some = ranks[start : start + _KEYS_PER_CALL]
            values = self._store.get_many([f"{folder}/{rank}" for rank in some])
            for rank, value in zip(some, values, strict=True):
                if value is not None:
                    found[rank] = Snapshot.from_bytes(value)
        return found
