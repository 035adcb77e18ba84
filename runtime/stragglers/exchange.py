"""Each rank keeps one key in the store up to date with its newest steps; rank 0 reads them all."""

from typing import Any

import msgspec
import numpy as np

from ..ranks.store import Store
from .detector import LONG_WINDOW
from .step_table import COLUMNS, OWN, WHOLE, Table

KEPT_STEPS = 4 * LONG_WINDOW


class Summary(msgspec.Struct, array_like=True):
    """`rows` is a Table that ends with the rank's `count`-th step of this run."""

    host: str
    phase: str
    phase_seconds: float
    train_step: int
    count: int
    rows: bytes

    @property
    def table(self) -> Table:
        return np.frombuffer(self.rows, np.float32).reshape(-1, COLUMNS)


def publish(store: Store, rank: int, summary: Summary) -> None:
    store.set(str(rank), msgspec.msgpack.encode(summary))


class _Peer:
    def __init__(self, summary: Summary, now: float) -> None:
        self.summary = summary
        self.heard = now
        self.table = summary.table

    def update(self, summary: Summary, now: float) -> None:
        if summary == self.summary:
            return
        new, table = summary.count - self.summary.count, summary.table
        if new > len(table):  # Some steps were missed.
            self.table = table
        elif new > 0:
            self.table = np.concatenate([self.table, table[-new:]])[-KEPT_STEPS:]
        self.summary, self.heard = summary, now


class Peers:
    """Rank 0's view of every rank that it has heard from."""

    def __init__(self, world_size: int) -> None:
        self._keys = [str(rank) for rank in range(world_size)]
        self._peers: dict[int, _Peer] = {}

    def read(self, store: Store, now: float) -> None:
        for rank, value in enumerate(store.get_many(self._keys)):
            if value is not None:
                summary = msgspec.msgpack.decode(value, type=Summary)
                self._peers.setdefault(rank, _Peer(summary, now)).update(summary, now)

    def host(self, rank: int) -> str:
        return self._peers[rank].summary.host

    def common_steps(self) -> tuple[list[int], Table, int]:
        """The ranks, their tables of the newest steps that all have done, and that step's count."""
        peers = {rank: peer for rank, peer in self._peers.items() if len(peer.table)}
        if not peers:
            return [], np.empty((0, 0, COLUMNS), np.float32), 0
        # A rank that has stopped reporting must not blind us to the rest.
        newest = max(peer.summary.count for peer in peers.values())
        peers = {r: p for r, p in peers.items() if newest - p.summary.count < KEPT_STEPS // 2}
        last = min(peer.summary.count for peer in peers.values())
        ends = [max(len(p.table) - (p.summary.count - last), 0) for p in peers.values()]
        length = min(*ends, LONG_WINDOW)
        tables = [p.table[end - length : end] for p, end in zip(peers.values(), ends, strict=True)]
        return list(peers), np.stack(tables), last

    def overview(self, now: float) -> list[dict[str, Any]]:
        """The rows of ranks.json."""
        rows = []
        for rank, peer in sorted(self._peers.items()):
            recent = peer.table[-20:]
            rows.append(
                {
                    "rank": rank,
                    "host": peer.summary.host,
                    "phase": peer.summary.phase,
                    "phase_seconds": round(peer.summary.phase_seconds, 3),
                    "train_step": peer.summary.train_step,
                    "step_seconds": _median(recent[:, WHOLE]),
                    "own_seconds": _median(recent[:, OWN].sum(axis=1)),
                    "heard_seconds": round(now - peer.heard, 3),
                }
            )
        return rows


def _median(values: Table) -> float | None:
    return round(float(np.sort(values)[len(values) // 2]), 6) if len(values) else None
