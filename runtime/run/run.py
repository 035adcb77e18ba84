"""What the callbacks and ranks of one run share: its id, folder, event log and store."""

import itertools
import os
import posixpath
import secrets
import socket
import threading
import time
from dataclasses import dataclass, field

from ...common.forks import fork_safe
from ...common.guard import shielded
from ...common.log import forget_warnings
from ...formats.run_folder import RunFolder
from ..ranks.store import Store, default_store, own_connection, rank_and_world_size
from .event_log import EventLog
from .signals import Signals

_distributed_runs = itertools.count()
_joining = fork_safe(threading.Lock())


@dataclass(eq=False)
class _Shared:
    """One run on one thread. Callbacks join it until the first of them leaves."""

    id: str
    place: tuple[int, int, int]
    has_store: bool
    thread: int = field(default_factory=threading.get_ident)
    signals: Signals = field(default_factory=Signals)
    owners: set[int] = field(default_factory=set)
    members: list["Run"] = field(default_factory=list)


_joinable: dict[int, _Shared] = {}  # By thread: a tuner may run several fits at once.
_open: list[_Shared] = []


def signals_of_this_thread() -> list[Signals]:
    here = os.getpid(), threading.get_ident()
    return [each.signals for each in list(_open) if (each.place[0], each.thread) == here]


class Run:
    """One callback's handle on the run."""

    def __init__(self, shared: _Shared, location: str) -> None:
        self._shared = shared
        self.id = shared.id
        _, self.rank, self.world_size = shared.place
        self.host = socket.gethostname()
        self.signals = shared.signals
        self.folder: RunFolder = RunFolder(location, shared.id)
        self.events: EventLog
        sibling = self._sibling()
        if sibling:
            self.folder, self.events = sibling.folder, sibling.events
        else:
            self.events = EventLog(self.folder, f"events/{self.id}/rank-{self.rank}.jsonl")

    @property
    def has_store(self) -> bool:
        return self._shared.has_store

    def connect(self, name: str) -> Store | None:
        """A new connection with keys under `name`, or None. It can block: use a thread."""
        # The job's store is never kept, or a new process group could not take its port.
        store = default_store() if self.has_store else None
        if store is None:
            return None
        return Store(own_connection(store), f"stepwatch/{self.id}/{name}/")

    def close(self) -> bool:
        """Leave the run. True for the last callback that writes to this folder."""
        with _joining:
            if self not in self._shared.members:
                return False
            self._shared.members.remove(self)
            for thread in [key for key, each in _joinable.items() if each is self._shared]:
                del _joinable[thread]
            if not self._shared.members:
                _open.remove(self._shared)
            if self._sibling():
                return False
        self.events.close()
        return True

    def _sibling(self) -> "Run | None":
        same = (run for run in self._shared.members if run.folder.location == self.folder.location)
        return next(same, None)


def open_run(
    owner: object,
    *,
    root: str | os.PathLike[str] | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    rank: int | None = None,
    world_size: int | None = None,
) -> Run:
    """Join the run that is starting on this thread, or begin one. No rank waits for another.

    `root` is the framework's own folder. Rank and size default to torch.distributed's.
    """
    if rank is None or world_size is None:
        rank, world_size = rank_and_world_size()
    place = (os.getpid(), rank, world_size)
    with _joining:
        shared = _joinable.get(threading.get_ident())
        if shared is None or shared.place != place or id(owner) in shared.owners:
            shared = _joinable[threading.get_ident()] = _begin(place)
            _open.append(shared)
        default = posixpath.join(os.fspath(root or os.getcwd()), "stepwatch", shared.id)
        run = Run(shared, default if output_dir is None else os.fspath(output_dir))
        shared.owners.add(id(owner))
        shared.members.append(run)
    return run


def _begin(place: tuple[int, int, int]) -> _Shared:
    forget_warnings()
    now = time.time()
    # Ids sort by their start, also within a second.
    fraction = f"{int(now % 1 * 1000):03}{secrets.token_hex(2)}"
    run_id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{fraction}"
    store = None
    if place[2] > 1:
        with shielded("reaching the other ranks"):
            found = default_store()
            if found is not None:
                attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
                key = f"{attempt}-{next(_distributed_runs)}"
                run_id = Store(found, "stepwatch/id/").set_if_absent(key, run_id.encode()).decode()
                store = found
    return _Shared(run_id, place, store is not None)
