"""What can be said of ranks that do not speak for themselves."""

from dataclasses import replace

from ...analysis.hangs.lines import users_line
from ...analysis.hangs.snapshot import Snapshot
from ...formats.stall_report import TRAINING_THREAD, RankState
from .processes import Process

_SILENCES = {
    "stopped": "the process is stopped",
    "dead": "the process is gone",
    "alive": "the process runs, so a call holds the GIL",
    None: "frozen, killed, or in a call that holds the GIL",
}


def of_silent_rank(last_heard: RankState, process: Process | None) -> Snapshot:
    """What can be said of a rank that does not answer."""
    stack = process.dumped_stack() if process else ()
    note = _SILENCES[process.state() if process else None]
    state = replace(last_heard, activity="silent", line=users_line(stack), note=note)
    return Snapshot(state, {TRAINING_THREAD: stack} if stack else {})


def without_store(own: Snapshot, world_size: int, host: Snapshot | None) -> list[Snapshot]:
    """All that one rank can say once the store is silent. `host` is rank 0, if it serves that."""
    snapshots = [Snapshot(RankState(rank, "unreachable")) for rank in range(world_size)]
    if host and host.state.activity == "silent":
        note = f"it hosts the store; {host.state.note}"
        step = own.state.train_step if host.state.train_step is None else host.state.train_step
        host = replace(host, state=replace(host.state, note=note, train_step=step))
    snapshots[0] = host or snapshots[0]
    snapshots[own.state.rank] = own
    return snapshots
