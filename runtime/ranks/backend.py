"""What a job's runtime can tell about this process. torch.distributed tells the most."""

import json
import os
import sys
from dataclasses import dataclass
from types import FrameType

from ...formats.stall_report import Collective, LoaderWorker
from .store import Store

UNNAMED = "collective"


@dataclass(frozen=True)
class Collectives:
    """What a rank waits in, or ran last. Unless this is `certain`, it may be waiting unseen."""

    last: Collective | None = None
    certain: bool = True
    timeout: float | None = None  # of the group that it waits in, in seconds
    blocks_host: bool = True  # False where only the device waits, and the host may be at work

    @property
    def waiting(self) -> bool:
        return self.last is not None and not self.last.finished


class Backend:
    """A process that knows only its rank. It is watched alone."""

    store_is_a_server = False
    """A server forgets a value that is overwritten. A FileStore keeps them all, and grows."""
    first_rank_hosts_store = False

    def __init__(self, rank: int = 0, world_size: int = 1) -> None:
        self.rank, self.world_size = rank, world_size

    def shared_store(self, in_jobs_namespace: bool = False) -> Store | None:
        """The job's own connection. Never keep it: a new process group needs its port."""
        return None

    def own_store(self) -> Store | None:
        """A new connection, where the store has those. None while nothing listens."""
        return self.shared_store()

    def store_is_listening(self) -> bool:
        return True

    def process_group_id(self) -> object:
        """Changes when the job makes its default group anew, and is None while it has none."""
        return 0

    def why_no_more_connections(self) -> str | None:
        """On rank 0: what keeps the store's host from taking one more from every rank."""
        return None

    def glance(self, frames: list[FrameType]) -> Collectives:
        """Cheap and safe at any time. `frames` are the training thread's, innermost first."""
        if self.world_size == 1:
            return Collectives()
        return Collectives(Collective(UNNAMED, finished=True), certain=False)

    def examine(self, glanced: Collectives) -> Collectives:
        """Add what only a costly look can tell. It is for a stall, after a first answer."""
        return glanced

    def awaited_loader_worker(self, frames: list[FrameType]) -> LoaderWorker | None:
        return None


def place_without_torch() -> tuple[int, int]:
    """The rank and the world's size under JAX or TensorFlow on several hosts."""
    # jax.process_index() would start JAX's devices, which the job may not have configured yet.
    jax = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if jax is not None and jax.client is not None:
        return jax.process_id, jax.num_processes
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge and bridge.backends_are_initialized() and bridge.process_count() > 1:
        return bridge.process_index(), bridge.process_count()  # A TPU pod needs no coordinator.
    config = json.loads(os.environ.get("TF_CONFIG") or "{}") if "tensorflow" in sys.modules else {}
    cluster, task = config.get("cluster", {}), config.get("task", {})
    tasks = [(kind, at) for kind in ("chief", "worker") for at in range(len(cluster.get(kind, ())))]
    own = task.get("type"), int(task.get("index", 0))
    return (tasks.index(own), len(tasks)) if own in tasks else (0, 1)
