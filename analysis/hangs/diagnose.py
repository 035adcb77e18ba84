"""The verdict on a hang that is over, from the flight recorder dumps that it left."""

import gc
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import fsspec
from msgspec.structs import replace as changed

from ...common.errors import InputError
from ...common.formatting import byte_size, rank_list
from ...common.locations import Locations, as_strings
from ...formats.stall_report import TRAINING_THREAD, RankState, StallReport
from .calls import CallRecord, CommCall, Members, as_members, ranks_of
from .dumps import MOST_RANKS, Dump, RecordedCalls, parse, stack_of
from .graph import WaitGraph
from .report import build_report
from .snapshot import Snapshot
from .verdict import judge

LARGEST_DUMP_BYTES = 256 << 20
_HISTORY = 4_000
_RANK_IN_A_NAME = re.compile(r"rank[-_]?(\d+)|(?<![\d.])(\d+)(?:\.[a-z]\w*)*$", re.IGNORECASE)
_STARTS_OF_A_DUMP = (b"\x80", b"{", b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")
_NO_DUMP, _DAMAGED = "left no dump", "left a dump that cannot be read"


class DumpVerdict(NamedTuple):
    report: StallReport
    notes: list[str]


def diagnose(paths: Locations) -> DumpVerdict:
    """Raises InputError if no dump can be read, or if they are not one job's."""
    notes: list[str] = []
    snapshots: dict[int, Snapshot] = {}
    members: dict[str, Members] = {}
    files = _files_by_rank(paths, notes)
    damaged = set()
    with _without_collections():
        for rank, own in sorted(files.items()):
            dumps = _read_all(own, notes)
            if dumps is None:
                damaged.add(rank)
            elif dumps:
                _check_one_job(rank, dumps)
                snapshots[rank] = _snapshot(rank, dumps)
                members |= {n: m for dump in dumps.values() for n, m in dump.members().items()}
    if not snapshots:
        given = ", ".join(as_strings(paths))
        raise InputError(notes[0] if notes else f"{given}: holds no flight recorder dump")
    if not any(each.calls and each.calls.groups for each in snapshots.values()):
        raise InputError("the dumps are empty: run the job with TORCH_FR_BUFFER_SIZE=2000")
    highest = max(*snapshots, *(max(ranks_of(m)) for m in set(members.values())), 0)
    while highest + 1 in damaged:  # Any other file with a number in its name is no rank's.
        highest += 1
    everyone = _with_roles(snapshots, range(highest + 1), damaged)
    verdict = judge(everyone)
    if not any(state.activity == "waiting" for state in verdict.ranks):
        verdict = replace(verdict, reason="no rank has an unfinished call, so these show no hang")
    if missing := [rank for rank in range(highest + 1) if rank not in snapshots]:
        notes.append(f"nothing is known of {rank_list(missing)}")
    return DumpVerdict(build_report("", verdict, everyone), notes)


def _files_by_rank(paths: Locations, notes: list[str]) -> dict[int, list[str]]:
    found: dict[int, list[str]] = defaultdict(list)
    for path in as_strings(paths):
        try:
            system, root = fsspec.core.url_to_fs(path)
        except (ValueError, ImportError) as error:
            raise InputError(f"{path}: {error}") from None
        if not system.exists(root):
            raise InputError(f"{path}: no such file or folder")
        for file in system.find(root):
            address = system.unstrip_protocol(file) if "://" in path else file
            rank = _rank_of(file)
            if rank is not None and address not in found[rank]:
                found[rank].append(address)
            elif rank is None and file == root:
                notes.append(f"{path}: its name holds no rank, as nccl_trace_rank_3 does")
    return found


def _rank_of(file: str) -> int | None:
    """Only a dump's name, or its folder's, says whose it is."""
    folder, name = posixpath.split(file)
    found = _RANK_IN_A_NAME.search(name) or re.search(r"rank[-_]?(\d+)()$", folder)
    rank = int(found[1] or found[2]) if found and not name.startswith(".") else MOST_RANKS
    return rank if rank < MOST_RANKS else None


def _read_all(files: list[str], notes: list[str]) -> dict[str, Dump] | None:
    """None if all that this rank left is damaged. Logs beside the dumps are passed over."""
    dumps, before = {}, len(notes)
    for file in files:
        try:
            if dump := _read(file):
                dumps[file] = dump
        except Exception as error:  # noqa: BLE001  (a damaged pickle can raise anything)
            notes.append(f"{file}: not a readable dump: {error or type(error).__name__}")
    return dumps if dumps or len(notes) == before else None


def _read(file: str) -> Dump | None:
    with fsspec.open(file, compression="infer", expand=False) as opened:
        if not (start := opened.read(64)):
            raise ValueError("it is empty")
        if not start.lstrip().startswith(_STARTS_OF_A_DUMP):
            return None
        content = start + opened.read(LARGEST_DUMP_BYTES)
    if len(content) > LARGEST_DUMP_BYTES:
        raise ValueError(f"it is larger than {byte_size(LARGEST_DUMP_BYTES)}")
    if dump := parse(content):
        dump.members()  # A fault in these, too, is this file's.
    return dump


def _check_one_job(rank: int, dumps: dict[str, Dump]) -> None:
    """A rank may leave a dump for each backend, and each as a pickle and as JSON."""
    firsts: dict[str, str] = {}
    for file, dump in list(dumps.items()):
        first = firsts.setdefault(dump.entries[-1].backend, file) if dump.entries else file
        if first == file:
            continue
        if dumps.pop(file).entries[-1].time_created_ns != dumps[first].entries[-1].time_created_ns:
            raise InputError(f"{first} and {file} are both rank {rank}'s: give one hang's dumps")


def _recorded(dumps: list[Dump]) -> RecordedCalls:
    """The thread with the most calls trains."""
    members = {name: ranks for dump in dumps for name, ranks in dump.members().items()}
    own = (entry for dump in dumps for entry in dump.entries if not entry.is_of_torchs_thread)
    threads = Counter(str(entry.thread_id) for entry in own)
    return RecordedCalls(dumps, members, max(threads, key=threads.__getitem__, default=None))


def _history(files: list[str]) -> list[CommCall]:
    """Read again, since the dumps of a thousand ranks would not fit into memory."""
    return _recorded([dump for file in files if (dump := _read(file))]).history(_HISTORY)


def _snapshot(rank: int, dumps: Mapping[str, Dump]) -> Snapshot:
    recorded = _recorded(list(dumps.values()))
    record, state, stacks = recorded.record(), RankState(rank, "moving"), {}
    if record.awaited:
        call = record.awaited[0]
        size = len(ranks_of(record.groups[call.channel].members)) or None
        state = RankState(rank, "waiting", line=call.line, collective=call.as_collective(size))
        stacks = {TRAINING_THREAD: stack_of(recorded.unfinished[0][0])}
    elif last := recorded.history(1):
        state = replace(state, line=last[0].line, collective=last[0].as_collective(finished=True))
    return Snapshot(state, stacks, calls=record, history=partial(_history, list(dumps)))


def _with_roles(snapshots: dict[int, Snapshot], world: range, damaged: set[int]) -> list[Snapshot]:
    """A rank with no unfinished call is stuck on its host only if another's call needs it."""
    records: dict[int, CallRecord] = {r: each.calls for r, each in snapshots.items() if each.calls}
    for record in records.values():
        # Gloo's dumps list no members, but the default group has every rank.
        if (default := record.groups.get("gloo:0")) and not default.members:
            record.groups["gloo:0"] = changed(default, members=as_members(world))
    graph = WaitGraph(records)
    ends = graph.awaited - graph.waits_in.keys()
    everyone = []
    for rank in world:
        if (snapshot := snapshots.get(rank)) is None:
            note = _DAMAGED if rank in damaged else _NO_DUMP
            # Of several without a dump, any may just have waited for another.
            is_cause = rank in ends and len(snapshots) == len(world) - 1 and note == _NO_DUMP
            is_cause = is_cause and not graph.in_cycles()
            snapshot = Snapshot(RankState(rank, "silent" if is_cause else "unwatched", note=note))
        elif snapshot.state.activity != "waiting":
            state = snapshot.state
            note = "with nothing pending, and short of the call that others wait in"
            note += f"; its last call was {state.collective}" if state.collective else ""
            note += f" at {state.line}" if state.line else ""
            stuck = replace(state, activity="stuck", note=note)
            snapshot = replace(
                snapshot, state=stuck if rank in ends else replace(state, activity="idle")
            )
        everyone.append(snapshot)
    return everyone


@contextmanager
def _without_collections() -> Iterator[None]:
    """A dump is many small containers with no cycle. Collecting them would double the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
