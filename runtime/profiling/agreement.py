"""All ranks record an extra window or none does, agreed through the store without a collective.

Rank 0 proposes steps a little ahead, and each rank that has not reached them votes yes. The last
yes sets the decision. A rank that gets there first sets it to no. Whoever sets it first wins.
"""

from __future__ import annotations

from dataclasses import astuple

import msgspec

from ..ranks.store import Store
from .schedule import Window
from .window_queue import Offer, WindowQueue

_YES, _NO = b"yes", b"no"


class Agreement:
    """One rank's part. Without a store, this rank decides alone."""

    def __init__(self, queue: WindowQueue, store: Store | None, world_size: int) -> None:
        self._queue = queue
        self._store = store
        self._world_size = world_size
        self._round = 0
        self._offer: Offer | None = None

    def propose(self, window: Window) -> bool | None:
        """On rank 0, when no proposal is open. Returns as `advance` does."""
        if self._store is not None:
            self._store.set(self._key("proposal"), msgspec.json.encode(astuple(window)))
            return self.advance()
        offer = self._queue.offer(window)
        if offer:
            self._queue.decide(offer, True)
        return offer is not None

    def advance(self) -> bool | None:
        """Vote on an open proposal. Returns its decision, once, when that has been made."""
        store = self._store
        if store is None:
            return None
        decision_key = self._key("decision")
        if self._offer is None:
            proposal = store.get(self._key("proposal"))
            if proposal is None:
                return None
            self._offer = self._queue.offer(Window(*msgspec.json.decode(proposal)))
            if self._offer and store.add(self._key("votes"), 1) == self._world_size:
                store.set_if_absent(decision_key, _YES)
        if self._offer is None or self._queue.step >= self._offer.window.begin:
            store.set_if_absent(decision_key, _NO)
        decision = store.get(decision_key)
        if decision is None:
            return None
        if self._offer:
            self._queue.decide(self._offer, decision == _YES)
        self._round, self._offer = self._round + 1, None
        return decision == _YES

    def _key(self, name: str) -> str:
        return f"{self._round}/{name}"
