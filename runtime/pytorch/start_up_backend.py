"""torch before a job's first run. The store can be there long before the process group is."""

import os
import sys
from types import FrameType
from typing import Any

from ..ranks.backend import Collectives
from ..ranks.store import Store
from .backend import TorchBackend
from .flight_recorder import distributed

_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)


def place_at_start_up() -> tuple[int, int]:
    """The rank and the world's size, from the process group or else from the launcher."""
    if dist := distributed():
        return dist.get_rank(), dist.get_world_size()
    for names in _LAUNCHERS:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            return int(rank), int(size)
    return 0, 1


class StartUpBackend(TorchBackend):
    """It goes by the launcher's address until there is a group, whose store is that same one."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._dialled: Any = None
        super().__init__(rank, world_size)

    def is_in_reach(self) -> bool:
        if super()._raw_store() is not None:
            return True
        can_dial = hasattr(sys.modules.get("torch.distributed"), "TCPStore") and self._server()
        return bool(can_dial) and self.store_is_listening() and not self.why_no_more_connections()

    def own_store(self) -> Store | None:
        dialled, self._dialled = self._dialled, None
        return super().own_store() if dialled is None else Store(dialled)

    def process_group_id(self) -> object:
        return 0

    def glance(self, frames: list[FrameType]) -> Collectives:
        seen = super().glance(frames)
        is_joining = seen.waiting and self.first_rank_hosts_store and not distributed()
        self.awaits_store_host = is_joining and self.rank != 0
        # Before its first group, a rank waits for no other but in init_process_group.
        return seen if seen.waiting or distributed() else Collectives()

    def _raw_store(self, in_jobs_namespace: bool = False) -> Any:
        if self._dialled is None and (of_the_group := super()._raw_store()) is not None:
            return of_the_group
        if self._dialled is None and self.is_in_reach() and (server := self._server()):
            self._dialled = self._dial(server)
        return self._dialled

    def _server(self) -> tuple[str, int] | None:
        if (store := super()._raw_store()) is not None:
            return (store.host, store.port) if hasattr(store, "port") else None
        host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT", "")
        return (host, int(port)) if host and port.isdecimal() and self.world_size > 1 else None
