"""torch as a job's runtime. Nothing here imports torch if the job has not."""

import os
import socket
import sys
import weakref
from contextlib import suppress
from datetime import timedelta
from types import FrameType
from typing import Any

import psutil

from ...analysis.hangs.calls import Calendar
from ...analysis.hangs.dumps import RecordedCalls
from ...formats.stall_report import LoaderWorker
from ..ranks.backend import Backend, Collectives, DeviceState, place_without_torch
from ..ranks.store import Store
from . import collectives, flight_recorder
from .flight_recorder import distributed
from .loader_workers import awaited_worker

_STORE_TIMEOUT = timedelta(seconds=10)
_SPARE_SHARE_OF_FILES = 0.2  # The job opens more later: NCCL connects lazily, and loaders start.


def backend_for(rank: int | None = None, world_size: int | None = None) -> Backend:
    """A framework may know the rank. Otherwise torch.distributed, JAX or TensorFlow is asked."""
    if rank is None or world_size is None:
        dist = distributed()
        rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist else (0, 1)
        if world_size == 1 and (place := place_without_torch())[1] > 1:
            return Backend(*place)
    return (TorchBackend if "torch" in sys.modules else Backend)(rank, world_size)


class TorchBackend(Backend):
    def __init__(self, rank: int, world_size: int) -> None:
        super().__init__(rank, world_size)
        self._last_server: tuple[str, int] | None = None
        self.store_is_a_server = (server := self._server()) is not None
        agent_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self.first_rank_hosts_store = self.store_is_a_server and not agent_hosts
        if server and agent_hosts:
            self.store_outlives_group = str(server[1]) == os.environ.get("MASTER_PORT")
        cuda = _cuda_in_use()
        self._streams = (
            [cuda.current_stream()]
            if cuda and _devices_in_use(cuda) == [cuda.current_device()]
            else []
        )

    def shared_store(self, in_jobs_namespace: bool = False) -> Store | None:
        raw = self._raw_store(in_jobs_namespace)
        return None if raw is None else Store(raw)

    def own_store(self) -> Store | None:
        if (server := self._server()) is None:
            return self.shared_store()
        return Store(self._dial(server)) if self.store_is_listening() else None

    def store_is_listening(self) -> bool:
        """torch prints a page of errors for any call to a store that has gone. This prints none."""
        if server := self._server():
            try:
                socket.create_connection(server, _STORE_TIMEOUT.total_seconds()).close()
            except OSError:
                return False
        return True

    def process_group_id(self) -> object:
        # A new group can get a dead one's address, so the group is given a token to carry.
        group = getattr(distributed(), "group", None)
        return group and group.WORLD and _tokens.setdefault(group.WORLD, object())

    def why_no_more_connections(self) -> str | None:
        """The host is this process or torchrun's agent, whose limit this process has inherited."""
        with suppress(psutil.Error, AttributeError):  # Not every system has such limits.
            host = psutil.Process(None if self.first_rank_hosts_store else os.getppid())
            limit = host.rlimit(psutil.RLIMIT_NOFILE)[0]
            needed = max(host.num_fds(), self.world_size) + self.world_size
            if self.store_is_a_server and 0 < limit * (1 - _SPARE_SHARE_OF_FILES) < needed:
                return (
                    f"the store's host may open {limit} files, and with ours it would need "
                    f"{needed} and some to spare (raise `ulimit -n`)"
                )
        return None

    def glance(self, frames: list[FrameType]) -> Collectives:
        is_seen = distributed() or any(f.f_code.co_name == "init_process_group" for f in frames)
        return collectives.glance(frames) if is_seen else super().glance(frames)

    def recorded_calls(self, thread: str | None, calendar: Calendar) -> RecordedCalls | None:
        return collectives.recorded_calls(thread, calendar)

    def device_state(self) -> DeviceState | None:
        if (cuda := _cuda_in_use()) is None:
            return None
        try:
            streams = [*self._streams, *map(cuda.default_stream, _devices_in_use(cuda))]
            return "idle" if all(stream.query() for stream in streams) else "busy"
        except RuntimeError:
            return "failed"

    def say_what_is_off(self) -> None:
        if flight_recorder.NCCL in flight_recorder.backends_in_use():
            flight_recorder.say_if_off()

    def awaited_loader_worker(self, frames: list[FrameType]) -> LoaderWorker | None:
        return awaited_worker(frames)

    def _dial(self, server: tuple[str, int]) -> Any:
        """A store's host does not count this client among the ranks that it waits for."""
        client = sys.modules["torch.distributed"].TCPStore
        return client(*server, timeout=_STORE_TIMEOUT, wait_for_workers=False)

    def _raw_store(self, in_jobs_namespace: bool = False) -> Any:
        dist = distributed()
        with suppress(ValueError, RuntimeError, AttributeError):  # The group may just have ended.
            if 1 < self.world_size == dist.get_world_size() and self.rank == dist.get_rank():
                store = dist.distributed_c10d._get_default_store()
                while isinstance(store, dist.PrefixStore) and not in_jobs_namespace:
                    store = store.underlying_store
                return store
        return None

    def _server(self) -> tuple[str, int] | None:
        """Without a process group, that of the last one."""
        store = self._raw_store()
        if distributed():  # Asked last, since the group can end at any moment.
            self._last_server = (store.host, store.port) if hasattr(store, "port") else None
        return self._last_server


_tokens: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


def _cuda_in_use() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and hasattr(cuda, "is_initialized") and cuda.is_initialized() else None


def _devices_in_use(cuda: Any) -> list[int]:
    """Asking any other device about a stream would create a context on it."""
    return [index for index in range(cuda.device_count()) if cuda.memory_reserved(index)]
