"""What a job's runtime can tell about this process. torch.distributed tells the most."""

import json
import os
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Literal

from ...analysis.hangs.calls import UNNAMED, Calendar, CommCall
from ...analysis.hangs.dumps import RecordedCalls
from ...formats.stall_report import Collective, LoaderWorker
from .store import Store

DeviceState = Literal["idle", "busy", "failed"]


@dataclass(frozen=True)
class Collectives:
    """What a rank waits in, or ran last. Unless this is `certain`, it may be waiting unseen."""

    last: Collective | None = None
    certain: bool = True
    timeout: float | None = None  # of the group that it waits in, in seconds
    blocks_host: bool = True  # False where only the device waits, and the host may be at work
    on_stack: CommCall | None = None  # the call that the host is in, as far as its stack shows

    @property
    def waiting(self) -> bool:
        return self.last is not None and not self.last.finished


class Backend:
    """A process that knows only its rank. It is watched alone."""

    store_is_a_server = False
    """A server forgets a value that is overwritten. A FileStore keeps them all, and grows."""
    first_rank_hosts_store = False
    store_outlives_group = False
    """The launcher hosts it, so it can be reached after `destroy_process_group`."""
    awaits_store_host = False
    """This rank tries to reach a store that rank 0 has not opened yet."""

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

    def recorded_calls(self, thread: str | None, calendar: Calendar) -> RecordedCalls | None:
        """Costly, and only for a stall. Calls of others than `thread` hold no training up."""
        return None

    def device_state(self) -> DeviceState | None:
        """Whether the training's stream has work left. Only for a stall: it spoils a capture."""
        return None

    def say_what_is_off(self) -> None:
        """Once, at a run's start: a setting that would make a verdict on a hang surer."""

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
