"""The rank whose process serves the store, and what can be said once the store is silent."""

from __future__ import annotations

import os
import sys
from dataclasses import replace

from ...formats.stall_report import RankState
from ..ranks.store import default_store
from .snapshot import Snapshot, without_answer


def first_rank_hosts_store() -> bool:
    """Under torchrun its agent does, and a FileStore has no host."""
    store = default_store()
    if store is None or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return False
    dist = sys.modules["torch.distributed"]
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return isinstance(store, dist.TCPStore)


def snapshots_without_store(
    own: Snapshot, world_size: int, host: Snapshot | None
) -> list[Snapshot]:
    """`host` is rank 0 as last heard, if it serves the store."""
    snapshots = [Snapshot(RankState(rank, "unreachable")) for rank in range(world_size)]
    if host:
        suspect = without_answer(0, host)
        if suspect.state.activity == "silent":
            # Its place was read once, long ago. In lockstep with us, it came as far as we did.
            note = f"it hosts the store; {suspect.state.note}"
            state = replace(suspect.state, note=note, phase=None, train_step=own.state.train_step)
            suspect = replace(suspect, state=state)
        snapshots[0] = suspect
    snapshots[own.state.rank] = own
    return snapshots
