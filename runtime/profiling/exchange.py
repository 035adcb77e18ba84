"""Summaries travel to rank 0 through the store, so ranks need no disk in common.

A sender takes the next number from a counter and writes under it, so rank 0 polls one key however
many ranks there are. It deletes what it has read.
"""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable
from typing import Protocol

import msgspec

from ..ranks.store import Store
from .schedule import Window

_PART_BYTES = 4 << 20  # The store refuses values above 8 MiB.
_POLL_SECONDS = 0.05

OnAnalysed = Callable[[], None] | None


class Delivery(msgspec.Struct):
    """One rank's part of a window: its summary, or why it has none."""

    window: Window
    rank: int
    summary: bytes | None
    problem: str | None = None
    wants_receipt: bool = False


class SummaryTransport(Protocol):
    """Where a rank's trace thread leaves its deliveries."""

    def open(self) -> None:
        """Called on that thread as the run begins."""

    def deliver(self, delivery: Delivery, on_analysed: OnAnalysed) -> None: ...

    def collect_receipts(self, wait: bool) -> None:
        """Call the `on_analysed` of the deliveries that have been analysed."""

    def end_by(self, deadline: float, failed: bool) -> None:
        """The run is over. Called before the last deliveries."""

    def close(self) -> list[str]:
        """Return the lines of the last verdict, on the rank that has it."""


class Sender:
    """The SummaryTransport of every rank but 0."""

    def __init__(self, connect: Callable[[], Store | None]) -> None:
        self._connect = connect
        self._store: Store | None = None
        self._receipts: dict[str, Callable[[], None]] = {}
        self._deadline = 0.0

    def open(self) -> None:
        # If the store's host dies, an open connection fails at once. A new one tries for minutes.
        self._store = self._connect()

    def deliver(self, delivery: Delivery, on_analysed: OnAnalysed) -> None:
        store = self._store = self._store or self._connect()
        if store is None:
            return
        delivery.wants_receipt = on_analysed is not None
        message = zlib.compress(msgspec.msgpack.encode(delivery), 1)
        number = store.add("count", 1)
        starts = range(0, len(message), _PART_BYTES)
        for part, start in enumerate(starts):
            store.set(f"{number}/{part}", message[start : start + _PART_BYTES])
        store.add(str(number), len(starts))  # Unlike set, it returns once the store has it all.
        if on_analysed:
            self._receipts[_receipt_key(delivery)] = on_analysed

    def collect_receipts(self, wait: bool) -> None:
        while self._store and self._receipts:
            key = next(iter(self._receipts))
            on_analysed = self._receipts.pop(key)  # If the store raises, the trace is kept.
            receipt = self._store.get(key)
            if receipt is not None:
                self._store.delete(key)
                if receipt == b"yes":
                    on_analysed()
                continue
            self._receipts = {key: on_analysed, **self._receipts}
            if not wait or time.monotonic() > self._deadline:
                return
            time.sleep(_POLL_SECONDS)

    def end_by(self, deadline: float, failed: bool) -> None:
        self._deadline = 0.0 if failed else deadline - 1.0

    def close(self) -> list[str]:
        self._store = None
        return []


class Receiver:
    """Rank 0's end."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._counted = 0
        self._unread: list[int] = []
        self._receipts: list[str] = []

    def receive(self) -> list[Delivery]:
        count = self._store.add("count", 0)
        numbers = [*self._unread, *range(self._counted + 1, count + 1)]
        self._counted, self._unread = count, []
        deliveries = []
        heads = self._store.get_many([str(number) for number in numbers])
        for number, parts in zip(numbers, heads, strict=True):
            if parts is None:
                self._unread.append(number)
                continue
            keys = [f"{number}/{part}" for part in range(int(parts))]
            message = b"".join(self._store.get(key) or b"" for key in keys)
            for key in (*keys, str(number)):
                self._store.delete(key)
            deliveries.append(msgspec.msgpack.decode(zlib.decompress(message), type=Delivery))
        return deliveries

    def send_receipts(self, deliveries: list[Delivery], analysed: bool) -> None:
        self._receipts = [_receipt_key(each) for each in deliveries if each.wants_receipt]
        for key in self._receipts:
            self._store.set(key, b"yes" if analysed else b"no")

    def wait_for_last_receipts(self, seconds: float) -> None:
        """The store may end with this process, so stay until they have been taken."""
        deadline = time.monotonic() + seconds
        while self._receipts and time.monotonic() < deadline:
            if self._store.get(self._receipts[-1]) is None:
                self._receipts.pop()
            else:
                time.sleep(_POLL_SECONDS)


def _receipt_key(delivery: Delivery) -> str:
    return f"receipt/{delivery.window.start}/{delivery.rank}"
