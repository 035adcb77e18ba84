"""What torch's flight recorder dumps, in a running job or at a timeout, and what that means."""

import functools
import io
import json
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import replace

from ...common.grouping import group_by
from ...formats.stall_report import Frame
from .calls import (
    UNNAMED,
    Calendar,
    CallRecord,
    CommCall,
    GroupProgress,
    Members,
    as_members,
    ranks_of,
)
from .lines import users_line

MOST_RANKS = 1_000_000
_MOST_PENDING_MESSAGES = 32
_NAME = re.compile(r"(?:(\w+):)?_?([^ ]*)(?: \d+(?:->|<-)(\d+))?")


class Entry(msgspec.Struct, gc=False):
    profiling_name: str = ""
    process_group: tuple[str, ...] = ("",)  # Its name and its description.
    pg_id: int = -1  # The rank's own number for that group.
    collective_seq_id: int | None = None  # A send or recv repeats the last collective's.
    p2p_seq_id: int = 0
    op_id: int = 0  # Counts collectives, sends and receives alike.
    input_sizes: tuple[tuple[int, ...], ...] = ()
    input_dtypes: tuple[str, ...] = ()
    time_created_ns: int = 0
    state: str = ""
    retired: bool = True
    thread_id: str | int = ""
    thread_name: str = ""
    frames: Any = ()  # Innermost first. Few are ever looked at, so they are not checked here.

    @property
    def backend(self) -> str:
        return _parts(self.profiling_name)[0]

    @property
    def is_message(self) -> bool:
        return _parts(self.profiling_name)[1] in ("send", "recv")

    @property
    def is_of_torchs_thread(self) -> bool:
        """Those run backward and DDP's hooks for the training thread."""
        return self.thread_name.startswith(("pt_autograd", "pt_gloo"))

    @property
    def is_over(self) -> bool:
        """Gloo only retires an entry. NCCL also retires one that has failed, or none at all."""
        return self.state == "completed" or (self.retired and self.backend != "nccl")


class GroupStatus(msgspec.Struct, gc=False):
    """Its numbers are those of collectives or of messages, whichever came last."""

    last_enqueued_collective: int = -1
    last_completed_collective: int = -1


class _GroupConfig(msgspec.Struct, gc=False):
    ranks: str | list[int] = "[]"


class Dump(msgspec.Struct):
    entries: list[Entry] = []
    pg_config: dict[str, _GroupConfig] = {}
    pg_status: dict[str, GroupStatus] = {}

    def members(self) -> dict[str, Members]:
        listed = {name: _listed(str(config.ranks)) for name, config in self.pg_config.items()}
        return {name: members for name, members in listed.items() if members}


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it would run code ({module}.{name}), and no dump does")


def parse(content: bytes) -> Dump | None:
    """From a pickle or JSON, or None if that is no dump. Raises whatever their readers do."""
    is_pickle = content.startswith(b"\x80")
    plain = _PlainData(io.BytesIO(content)).load() if is_pickle else json.loads(content)
    if not isinstance(plain, dict) or not plain.keys() & {"entries", "pg_status", "pg_config"}:
        return None
    return msgspec.convert(plain, Dump, strict=False)


class RecordedCalls:
    """One rank's dumps, one for each recorder. Without a `training_thread`, every thread counts."""

    def __init__(
        self,
        dumps: Sequence[Dump],
        members: Mapping[str, Members],
        training_thread: str | None = None,
        calendar: Calendar | None = None,
    ) -> None:
        self._calendar = calendar or Calendar()
        self._members = members
        self.entries = [entry for dump in dumps for entry in dump.entries]
        has_called = any(str(entry.thread_id) == training_thread for entry in self.entries)
        self._training_thread = training_thread if has_called else None
        if len(dumps) > 1:
            self.entries.sort(key=lambda entry: entry.time_created_ns)
        self.unfinished: list[list[Entry]] = []
        """Oldest first. Calls that were issued as one batch stay together."""
        self._groups: dict[str, GroupProgress] = {}
        self._has_finished_calls = any(entry.is_over for entry in self.entries)
        for dump in dumps:
            self._read(dump)
        self.unfinished.sort(key=lambda batch: batch[0].time_created_ns)

    def record(self) -> CallRecord:
        pending: list[CommCall] = []
        channels: set[str] = set()
        queue_is_empty = True
        for batch in self.unfinished:
            is_started = batch[-1].state == "started"
            for entry in [each for each in batch if each.is_message] or batch[:1]:
                channel = f"{entry.backend}:{entry.process_group[0]}"
                if (
                    len(pending) < _MOST_PENDING_MESSAGES
                    if entry.is_message
                    else channel not in channels
                ):
                    is_first = queue_is_empty or is_started or entry.backend == "gloo"
                    call = self._calendar.placed(self._call(entry), entry.time_created_ns)
                    pending.append(replace(call, is_first=is_first, is_started=is_started))
                    channels |= set() if entry.is_message else {channel}
            queue_is_empty &= batch[0].backend == "gloo" or self._is_aside(batch[0])
        return CallRecord(tuple(pending), self._groups)

    def history(self, most: int) -> list[CommCall]:
        """The training's last calls, up to the first unfinished one on a device, or gloo's last."""
        own = [batch[0] for batch in self.unfinished if not self._is_aside(batch[0])]
        last = next((each for each in own if each.backend != "gloo"), None)
        entries = []
        for entry in self.entries if self._has_finished_calls else own:
            if not self._is_aside(entry) and _parts(entry.profiling_name)[1] != "coalesced":
                entries.append(entry)
            if entry is last:
                break
        times = [entry.time_created_ns for entry in entries[-most:]]
        calls = map(self._call, entries[-most:])
        return list(map(self._calendar.placed, calls, times, [None, *times]))

    def _read(self, dump: Dump) -> None:
        is_whole_ring = any(entry.is_over for entry in dump.entries)
        by_group = group_by(dump.entries, lambda entry: entry.process_group[0])
        for name, entries in by_group.items():
            status = None if is_whole_ring else dump.pg_status.get(str(entries[0].pg_id))
            unfinished = list(_unfinished(entries, status))
            numbers = [
                each[0].collective_seq_id or 0 for each in unfinished if not each[0].is_message
            ]
            issued = entries[-1].collective_seq_id or 0
            completed = numbers[0] - 1 if numbers else issued
            progress = GroupProgress(self._members.get(name, ()), issued, completed)
            self._groups[f"{entries[0].backend}:{name}"] = progress
            self.unfinished += unfinished
        for name, status in _statuses_by_name(dump).items():
            if name not in by_group:
                done = status.last_completed_collective
                self._groups[f"?:{name}"] = GroupProgress((), done, done)

    def _is_aside(self, entry: Entry) -> bool:
        is_training = self._training_thread in (None, str(entry.thread_id))
        return not (is_training or entry.is_of_torchs_thread)

    def _call(self, entry: Entry) -> CommCall:
        (backend, operation, place), group = _parts(entry.profiling_name), entry.process_group[0]
        members = ranks_of(self._members.get(group, ()))
        return CommCall(
            operation,
            backend,
            group,
            number=None if entry.is_message else entry.collective_seq_id,
            peer=members[place] if place is not None and place < len(members) else None,
            sizes=entry.input_sizes[:4],
            dtypes=entry.input_dtypes[:1],
            line=users_line(stack_of(entry)),
            is_aside=self._is_aside(entry),
        )


def stack_of(entry: Entry) -> tuple[Frame, ...]:
    """Outermost first, without the frames of C++."""
    frames = entry.frames if isinstance(entry.frames, list) else []
    return tuple(
        Frame(file, each["line"], str(each.get("name")))
        for each in reversed(frames)
        if isinstance(each, dict) and isinstance(each.get("line"), int)
        if (file := str(each.get("filename"))).endswith((".py", ">"))
    )


def _unfinished(entries: list[Entry], status: GroupStatus | None) -> Iterator[list[Entry]]:
    """One group's. `status` is given where the dump has left the completed entries out."""
    over = (each for each in reversed(entries) if each.is_over and each.p2p_seq_id == 0)
    # NCCL runs a group's collectives in order, whatever the entries' reused events now say.
    last_over = next(over, None) if entries[0].backend == "nccl" else None
    recent = entries[entries.index(last_over) :] if last_over else entries
    for _, found in groupby(recent, lambda entry: (entry.collective_seq_id, entry.p2p_seq_id)):
        batch = list(found)
        # The calls of a batch never complete. The entry "coalesced" after them does.
        is_closed = batch[-1].profiling_name.endswith(":coalesced")
        if not batch[-1].is_over and (is_closed or not _has_lost_its_end(batch, status)):
            yield batch


def _has_lost_its_end(batch: list[Entry], status: GroupStatus | None) -> bool:
    if status is None or not batch[0].is_message:
        return status is not None and len(batch) > 1
    done = status.last_completed_collective
    has_gone_on = batch[0].p2p_seq_id <= done != batch[0].collective_seq_id
    return len(batch) > 1 or has_gone_on or done == status.last_enqueued_collective


def _statuses_by_name(dump: Dump) -> dict[str, GroupStatus]:
    """Only entries link a status to a name. But both are numbered as the groups are made."""
    if len(dump.pg_config) != len(dump.pg_status):
        return {}
    if not all(key.isdecimal() for key in (*dump.pg_config, *dump.pg_status)):
        return {}
    ids = dict(zip(sorted(dump.pg_config, key=int), sorted(dump.pg_status, key=int), strict=True))
    linked = {(entry.process_group[0], entry.pg_id) for entry in dump.entries}
    is_borne_out = all(ids.get(name) == str(own_id) for name, own_id in linked)
    return {name: dump.pg_status[own_id] for name, own_id in ids.items()} if is_borne_out else {}


@functools.lru_cache(maxsize=4_096)
def _parts(name: str) -> tuple[str, str, int | None]:
    """'nccl:send 0->3' gives the backend, the operation, and the peer's place in the group."""
    found = _NAME.match(name)
    assert found  # Every part is optional.
    return found[1] or "", found[2] or UNNAMED, int(found[3]) if found[3] else None


@functools.lru_cache(maxsize=4_096)
def _listed(ranks: str) -> Members:
    listed = msgspec.json.decode(ranks, type=list[int])
    if not all(0 <= rank < MOST_RANKS for rank in listed):
        raise ValueError(f"a group has a rank that is not from 0 to {MOST_RANKS:,}")
    return as_members(listed)
