"""Simulated GPUs with NCCL and its flight recorder.

A host enqueues work and runs on. Its GPU starts a piece once all that it depends on is over. A
collective is over once every member has started the same one, and a mismatch raises nothing.
"""

import json
import pickle
import threading
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

AUTOGRAD_THREAD = 140_002
RING = 2_000


class Op(NamedTuple):
    """`kind` is a collective's name, or one of the names that `Host.issue` knows."""

    kind: str
    group: str = "0"
    size: int = 1024
    peer: int | None = None
    line: int = 1
    overlaps: bool = False  # The stream goes on, and waits for it only at the next "join".
    parts: tuple = ()  # Of a batch or a graph. For a phase, its name.


@dataclass(frozen=True)
class Settings:
    records: bool = True
    keeps_stacks: bool = True
    times_calls: bool = False  # TORCH_NCCL_ENABLE_TIMING
    blocks: bool = False  # TORCH_NCCL_BLOCKING_WAIT
    buffers_sends: bool = False  # A small message leaves before its recv is there.
    launch_queue: int = 64


@dataclass(eq=False)
class Work:
    after: list
    meets: list = field(default_factory=list)  # (where, what must be equal there)
    never_ends: bool = False
    is_started: bool = False
    is_over: bool = False


class Host:
    def __init__(self, cluster, rank, program):
        self.cluster, self.rank, self.program = cluster, rank, program
        self.settings = cluster.settings
        self.groups = {name: ranks for name, ranks in cluster.groups.items() if rank in ranks}
        self.queue, self.marks, self.ring, self.works = [], deque(), deque(maxlen=RING), []
        self.op, self.awaits, self.phase = Op("kernel"), None, "setup"
        self.is_asleep = self.dies_in_next_call = False
        self.on_mark = lambda label: None
        self._streams, self._overlapping = {}, []
        self._collectives, self._messages, self._ops, self._sent = (Counter() for _ in range(4))

    @property
    def is_idle(self):
        return "compute" not in self._streams or self._streams["compute"].is_over

    @property
    def is_blocked(self):
        is_full = len(self.queue) >= self.settings.launch_queue
        return self.is_asleep or is_full or not (self.awaits is None or self.awaits.is_over)

    def issue(self, op):
        self.op, self.awaits = op, None
        match op.kind:
            case "phase" | "step":
                self.phase = op.parts or self.phase
                self.on_mark(op.parts or 1)
                self.marks.append((self.cluster.clock(), self._enqueue()))
            case "kernel" | "endless kernel":
                self._enqueue().never_ends = op.kind != "kernel"
            case "join":
                self._enqueue().after += self._overlapping
                self._overlapping = []
            case "item":
                self.awaits = self._enqueue()
            case "sleep":
                self.is_asleep = True
            case "fail in next call":
                self.dies_in_next_call = True
            case "graph":  # A replay makes no entry, and counts for nothing.
                for part in op.parts:
                    self._enqueue().meets = [self._meeting(part, "replay")]
            case _:
                self._communicate(op)

    def _enqueue(self, stream="compute", overlaps=False):
        work = Work([self._streams[name] for name in ("compute", stream) if name in self._streams])
        self._streams |= {stream: work} if overlaps else {stream: work, "compute": work}
        self._overlapping += [work] * overlaps
        self.queue.append(work)
        return work

    def _meeting(self, op, kind="call"):
        if op.peer is None:
            self._sent[op.group, kind] += 1
            place = op.group, kind, self._sent[op.group, kind]
            return place, self.groups[op.group], (op.kind, op.kind != "all_to_all" and op.size)
        ends = (self.rank, op.peer) if op.kind == "send" else (op.peer, self.rank)
        self._sent[op.group, ends] += 1
        needs = ends[:1] if op.kind == "send" and self.settings.buffers_sends else ends
        return (op.group, ends, self._sent[op.group, ends]), needs, op.size

    def _communicate(self, op):
        work, parts = self._enqueue(op.group, op.overlaps), op.parts or (op,)
        work.meets = [self._meeting(part) for part in parts]
        work.never_ends, self.dies_in_next_call = self.dies_in_next_call, False
        counts = self._collectives if parts[0].peer is None else self._messages
        counts[op.group] += 1
        self.works.append((op.group, counts[op.group], work))
        for part in parts:
            self._ops[op.group] += 1
            self._record(part, None if op.parts else work)
        if op.parts:
            self._record(op._replace(kind="coalesced"), work)
        if op.kind == "barrier" or (self.settings.blocks and not op.overlaps):
            self.awaits = work

    def _record(self, op, work):
        members, is_backward = self.groups[op.group], self.phase == "backward"
        name = {"barrier": "all_reduce_barrier"}.get(op.kind, op.kind)
        if op.peer is not None:
            arrow = "->" if op.kind == "send" else "<-"
            name += f" {members.index(self.rank)}{arrow}{members.index(op.peer)}"
        sizes = [] if op.kind == "coalesced" else [[op.size]]
        grows, shrinks = (len(members) if each in op.kind else 1 for each in ("gather", "scatter"))
        entry = {
            "record_id": self._ops.total(),
            "pg_id": list(self.groups).index(op.group),
            "process_group": (op.group, "undefined"),
            "thread_name": "pt_autograd_0" if is_backward else "python3",
            "thread_id": str(AUTOGRAD_THREAD if is_backward else threading.get_ident()),
            "collective_seq_id": self._collectives[op.group],
            "p2p_seq_id": self._messages[op.group],
            "op_id": self._ops[op.group],
            "profiling_name": f"nccl:{name}",
            "time_created_ns": int(self.cluster.clock() * 1e9),
            "input_sizes": sizes,
            "input_dtypes": ["BFloat16"] * len(sizes),
            "output_sizes": [[op.size * grows // shrinks]] * len(sizes),
            "output_dtypes": ["BFloat16"] * len(sizes),
            "timeout_ms": 600_000,
            "is_p2p": op.peer is not None or op.kind == "coalesced",
        }
        if self.settings.records:
            self.ring.append((entry, op.line, work))

    def dump(self, includeCollectives=True, includeStackTraces=True, onlyActive=False):
        """As `_dump_nccl_trace` gives it, before it is pickled."""
        settings, status, entries = self.settings, {}, []
        for group, number, work in self.works if settings.records else ():
            own = status.setdefault(
                str(list(self.groups).index(group)),
                {"last_started_collective": -1, "last_completed_collective": -1},
            )
            own["last_enqueued_collective"] = number
            if work.is_over and not settings.blocks:  # Then no watchdog runs.
                own["last_completed_collective"] = number
        for entry, line, work in self.ring if includeCollectives else ():
            is_over, is_started = bool(work and work.is_over), work and work.is_started
            state = "started" if is_started and settings.times_calls else "scheduled"
            entry = entry | {
                "state": "completed" if is_over else state,
                "time_discovered_started_ns": None,
                "time_discovered_completed_ns": None,
                "retired": is_over and not settings.blocks,
            }
            if includeStackTraces and settings.keeps_stacks:
                entry["frames"] = [{"name": "train", "filename": "/job/train.py", "line": line}]
            entries += [entry] * (not (onlyActive and entry["retired"]))
        config = {
            name: {"name": name, "desc": "undefined", "ranks": str(list(ranks))}
            for name, ranks in self.groups.items()
            if str(list(self.groups).index(name)) in status
        }
        return {"version": "2.9", "pg_config": config, "pg_status": status, "entries": entries}

    def pickled(self, *options):
        return pickle.dumps(self.dump(*options))

    def as_json(self, **options):
        return json.dumps(self.dump(**options)).encode()


class Cluster:
    def __init__(self, groups, programs, settings, clock, cut):
        self.groups, self.settings, self.clock = groups, settings, clock
        self.cut = cut
        """Pairs of ranks between which nothing arrives any more."""
        self.hosts = [Host(self, rank, program) for rank, program in enumerate(programs)]
        self._arrived = {}

    def run(self):
        """Until each host has ended one more step, or nothing can move."""
        hosts = list(self.hosts)
        while self._run_devices() | any([self._run_host(host, hosts) for host in list(hosts)]):  # noqa: C419
            pass

    def _run_host(self, host, hosts):
        has_moved = False
        while host in hosts and not host.is_blocked:
            self.clock.advance(1e-5)
            host.issue(next(host.program))
            has_moved = True
            if host.op.kind == "step":
                hosts.remove(host)
        return has_moved

    def _run_devices(self):
        has_moved = False
        for host in self.hosts:
            for work in host.queue:
                if not work.is_started and all(each.is_over for each in work.after):
                    work.is_started = has_moved = True
                    for place, _, what in work.meets:
                        self._arrived.setdefault(place, {})[host.rank] = what
                if work.is_started and not work.never_ends and all(map(self._is_met, work.meets)):
                    work.is_over = has_moved = True
            host.queue = [work for work in host.queue if not work.is_over]
            while host.marks and host.marks[0][1].is_over:
                host.marks.popleft()
        return has_moved

    def _is_met(self, meeting):
        place, needs, what = meeting
        arrived = self._arrived[place]
        is_cut = any(pair <= set(needs) for pair in self.cut)
        if is_cut or len(arrived) < len(needs):
            return False
        return all(rank in arrived and arrived[rank] == what for rank in needs)
