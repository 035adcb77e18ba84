"""A simulated job that writes profiler traces, and knows the truth about them.

    job = data_parallel(world_size=4, delays={2: 5000})   # rank 2 loads data 5 ms longer
    job.write(folder, skew={1: 3e6}, drop=0.1, shuffle=True)
    job.wait_us[0], job.transfer_us[0]

Build other jobs from `Job.work`, `Job.collective`, `Job.send` and `Job.step`. Times are µs.
"""

import gzip
import json
import random
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from stepwatch.analysis.analyze import analyze
from stepwatch.analysis.readers.kineto.names import LEFT_OUT

# nccl: groups and sequence numbers. nccl-2024: groups only. nccl-2022: neither, nor a list of
# groups. gloo: a list of groups, and two worker threads for each.
STYLES = ("nccl", "nccl-2024", "nccl-2022", "gloo")
BASE_NS = 1_735_000_000 * 10**9
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
_NCCL_NAMES = {
    "all_reduce": ("allreduce", "AllReduce"),
    "all_gather": ("_allgather_base", "AllGather"),
    "reduce_scatter": ("_reduce_scatter_base", "ReduceScatter"),
    "all_to_all": ("all_to_allv", "SendRecv"),
    "broadcast": ("broadcast", "Broadcast"),
    "send": ("send", "SendRecv"),
    "recv": ("recv", "SendRecv"),
}
_C10D_NAMES = {
    "all_reduce": "allreduce_",
    "all_gather": "_allgather_base_",
    "all_to_all": "alltoall_base_",
    "broadcast": "broadcast_",
    "send": "send",
    "recv": "recv_",
}


class Call(NamedTuple):
    identity: int  # Shared by the calls of one collective.
    operation: str
    ranks: tuple
    sequence: int
    elements: int
    start: float
    end: float
    peer: int | None = None


class Job:
    """Ranks that work, and meet in blocking collectives.

    `noise` is a share of each work's time. The ranks of a collective end up to `jitter` µs apart.
    """

    def __init__(self, world_size, style="nccl", seed=0, noise=0.0, jitter=0.0, first_step=5):
        assert style in STYLES
        self.world_size, self.style, self.noise = world_size, style, noise
        self.random, self.jitter = random.Random(seed), jitter
        self.world = tuple(range(world_size))
        self.groups = {self.world: 0}  # In order of creation.
        self.now = [1000.0] * world_size
        self.calls, self.works, self.steps = (defaultdict(list) for _ in range(3))
        self.wait_us, self.transfer_us = defaultdict(float), defaultdict(float)
        self.written = {}  # Each rank's calls that the last `write` kept.
        self._step, self._identity, self._sequences = first_step, 0, defaultdict(int)

    @contextmanager
    def step(self):
        starts = list(self.now)
        yield self._step
        for rank, start in enumerate(starts):
            self.now[rank] += 5
            self.steps[rank].append((self._step, start, self.now[rank]))
        self._step += 1

    def work(self, us, name="aten::mm", ranks=None, extra=None):
        """`extra` adds time on some ranks. LOADER is host time, and None leaves no event."""
        for rank in self.world if ranks is None else ranks:
            time = us * (1 + self.random.uniform(-self.noise, self.noise))
            start = self.now[rank] + 10
            self.now[rank] = start + time + (extra or {}).get(rank, 0)
            if name:
                self.works[rank].append((name, start, self.now[rank]))

    def collective(self, operation="all_reduce", ranks=None, elements=2**18, transfer=400.0):
        ranks = self.world if ranks is None else tuple(ranks)
        self.groups.setdefault(ranks, len(self.groups))
        self._sequences[ranks] += 1
        self._identity += 1
        end = max(self.now[rank] for rank in ranks) + 30 + transfer
        for rank in ranks:
            start, sequence = self.now[rank] + 30, self._sequences[ranks]
            self._add(rank, Call(self._identity, operation, ranks, sequence, elements, start, end))
            self.wait_us[rank] += end - start - transfer
            self.transfer_us[rank] += transfer

    def send(self, source, target, elements=2**18, transfer=400.0, eager=False):
        """An eager sender copies into a buffer and leaves without waiting for the receiver."""
        self._identity += 1
        sent, asked = self.now[source] + 30, self.now[target] + 30
        end = max(sent, asked) + transfer
        left = sent + transfer / 10 if eager else end
        common = (self.world, 0, elements)
        self._add(source, Call(self._identity, "send", *common, sent, left, target))
        self._add(target, Call(self._identity, "recv", *common, asked, end, source))
        for rank, start, stop in ((source, sent, left), (target, asked, end)):
            wait = max(sent, asked) - start if max(sent, asked) <= stop else 0
            self.wait_us[rank] += wait
            self.transfer_us[rank] += stop - start - wait

    def _add(self, rank, call):
        if self.jitter:
            call = call._replace(end=call.end + self.random.uniform(0, self.jitter))
        self.calls[rank].append(call)
        self.now[rank] = call.end

    def write(
        self, folder, *, skew=None, drop=0.0, shuffle=False, ranks=None, host=None, name="rank",
        started_s=0, compress=False,
    ):  # fmt: skip
        """One file per rank. `skew` is how far each clock is ahead; `host` is f(rank) -> name.

        `drop` is the share of calls to lose, or f(rank, call) -> bool.
        """
        Path(folder).mkdir(parents=True, exist_ok=True)
        lost = drop if callable(drop) else lambda *_: self.random.random() < drop
        paths = []
        for rank in self.world if ranks is None else ranks:
            self.written[rank] = [call for call in self.calls[rank] if not lost(rank, call)]
            events = list(self._events(rank))
            for event in events:
                event["ts"] = round(event["ts"] + (skew or {}).get(rank, 0) + started_s * 1e6, 3)
            if shuffle:
                self.random.shuffle(events)
            trace = {"schemaVersion": 1, "distributedInfo": self._info(rank)}
            trace |= {"host_name": host(rank)} if host else {}
            trace |= {"baseTimeNanoseconds": BASE_NS, "traceEvents": events}
            content = json.dumps(trace).encode()
            paths.append(Path(folder, f"{name}{rank}.pt.trace.json{'.gz' if compress else ''}"))
            paths[-1].write_bytes(gzip.compress(content, 1) if compress else content)
        return paths

    def _info(self, rank):
        backend = self.style[:4]
        info = {"backend": backend, "rank": rank, "world_size": self.world_size}
        if self.style != "nccl-2022":
            info["pg_config"] = [
                {
                    "pg_name": str(index),
                    "pg_desc": "undefined" if index else "default_pg",
                    "backend_config": "cpu:gloo" if backend == "gloo" else "cuda:nccl",
                    "pg_size": len(ranks),
                    "ranks": list(ranks),
                }
                for ranks, index in self.groups.items()
                if rank in ranks
            ]
        return info

    def _events(self, rank):
        for number, start, end in self.steps[rank]:
            yield _event("user_annotation", f"ProfilerStep#{number}", start, end)
        for index, (name, start, end) in enumerate(self.works[rank], 10**6):
            if name in (LOADER, LEFT_OUT):
                yield _event("user_annotation", name, start, end)
            elif self.style == "gloo":
                yield _event("cpu_op", name, start, end)
            else:
                yield _event("cpu_op", name, start - 8, start - 1)
                yield from _kernel(f"{name.split(':')[-1]}_kernel", start, end, 7, index, {})
        for index, call in enumerate(self.written[rank], 1):
            yield from self._gloo(call) if self.style == "gloo" else self._nccl(call, index)

    def _gloo(self, call):
        shape = {"Input Dims": [[call.elements]], "Input type": ["float"]}
        issue = f"c10d::{_C10D_NAMES[call.operation]}"
        if call.peer is None:
            thread = 200 + 3 * self.groups[call.ranks] + call.sequence % 2
            yield _event("cpu_op", issue, call.start - 20, call.start - 5)
        else:
            thread, inputs = 100, {"Concrete Inputs": ["", "", str(call.peer), "0"]}
            yield _event("cpu_op", issue, call.start - 20, call.start + 5, args=inputs)
        name = f"gloo:{call.operation}"
        yield _event("user_annotation", name, call.start, call.end, thread, shape)

    def _nccl(self, call, correlation):
        name, kernel = _NCCL_NAMES[call.operation]
        size, group, args = len(call.ranks), self.groups[call.ranks], {}
        if self.style != "nccl-2022":
            scale = {"all_gather": size, "reduce_scatter": 1 / size}.get(call.operation, 1)
            args = {
                "Collective name": name,
                "In msg nelems": call.elements,
                "Out msg nelems": int(call.elements * scale),
                "Group size": size,
                "dtype": "Float",
                "Process Group Name": str(group),
                "Process Group Ranks": str(list(call.ranks))
                if size <= 30
                else f"[{call.ranks[0]}, {call.ranks[1]}, ..., {call.ranks[-1]}]",
            }
            if call.peer is not None:
                args["Dst Rank" if call.operation == "send" else "Src Rank"] = call.peer
            elif self.style == "nccl":
                args["Seq"] = call.sequence
        shape = {"Input Dims": [[call.elements]], "Input type": ["float"]}
        annotation = f"nccl:{call.operation}"
        yield _event("user_annotation", annotation, call.start - 20, call.start - 1, args=shape)
        kernel = f"ncclDevKernel_{kernel}(ncclDevComm*, unsigned long, ncclWork*)"
        yield from _kernel(kernel, call.start, call.end, 20 + group, correlation, args)


def _event(category, name, start, end, thread=100, args=None, process=100):
    return {
        "ph": "X", "cat": category, "name": name, "pid": process, "tid": thread,
        "ts": start, "dur": round(end - start, 3), "args": args or {},
    }  # fmt: skip


def _kernel(name, start, end, stream, correlation, args):
    link = {"correlation": correlation}
    yield _event("cuda_runtime", "cudaLaunchKernel", start - 6, start - 3, args=link)
    yield _event("kernel", name, start, end, stream, {**link, "stream": stream, **args}, process=0)


def window_of(job, folder, **options):
    """Write the job's traces, and analyse them."""
    (window,) = analyze(job.write(folder, **options)).windows
    return window


def data_parallel(world_size=4, steps=3, delays=None, buckets=3, **options):
    """Load, compute, and all-reduce in buckets. `delays` slows some ranks' loaders."""
    job = Job(world_size, **options)
    for _ in range(steps):
        with job.step():
            job.work(1000, LOADER, extra=delays)
            job.work(8000)
            for _ in range(buckets):
                job.work(3000, "aten::addmm")
                job.collective()
    return job


def tensor_and_data_parallel(world_size=8, width=2, steps=3, delays=None, layers=2, **options):
    """Neighbours all-reduce after each layer; then equal places in those groups do."""
    job = Job(world_size, **options)
    for _ in range(steps):
        with job.step():
            job.work(1000, LOADER, extra=delays)
            for _ in range(layers):
                job.work(5000)
                for first in range(0, world_size, width):
                    job.collective(ranks=range(first, first + width))
            job.work(5000)
            for place in range(width):
                job.collective(ranks=range(place, world_size, width), elements=2**20, transfer=900)
            job.work(500)
            job.collective(elements=1, transfer=50)
    return job


def pipeline(world_size=4, steps=3, delays=None, micro_batches=4, slow_link=None, **options):
    """Stages pass micro-batches forward, then back. `slow_link` is a (source, target) pair."""
    job = Job(world_size, **options)
    for _ in range(steps):
        with job.step():
            for stages in (job.world, job.world[::-1]):
                for _ in range(micro_batches):
                    for source, target in zip(stages, (*stages[1:], None), strict=True):
                        job.work(3000, ranks=[source], extra=delays)
                        if target is not None:
                            job.send(
                                source,
                                target,
                                transfer=4000 if (source, target) == slow_link else 300,
                            )
    return job
