"""Seeded jobs for the simulated GPUs: a layout, the recorder's settings and a planted fault."""

import functools
import itertools
import random
from dataclasses import dataclass

from tests.nccl.cluster import Cluster, Op, Settings
from tests.support.clock import FakeClock

FAULTS = ("host", "kernel", "dying GPU", "skip", "extra", "size", "link")
CAUSES = {
    "host": "hang",
    "kernel": "device",
    "dying GPU": "device",
    "skip": "mismatch",
    "extra": "mismatch",
    "size": "mismatch",
}
FAULTY_STEP = 7
_CALLS = ("all_reduce", "_all_gather_base", "_reduce_scatter_base")


@dataclass(frozen=True)
class Layout:
    data: int = 2
    tensor: int = 1
    stages: int = 1
    shards: bool = False
    experts: bool = False
    batches_messages: bool = False
    replays_graphs: bool = False
    syncs_every: int = 1

    @property
    def size(self):
        return self.data * self.tensor * self.stages

    def place(self, rank):
        return rank // self.tensor % self.data, rank % self.tensor, rank // self.tensor // self.data

    def peers(self, rank, axis):
        count = (self.data, self.tensor, self.stages)[axis]
        stride = (self.tensor, 1, self.tensor * self.data)[axis]
        first = rank - self.place(rank)[axis] * stride
        return range(first, first + count * stride, stride)

    @functools.cached_property
    def groups(self):
        found = (self.peers(rank, axis) for axis in range(3) for rank in range(self.size))
        listed = [range(self.size), *dict.fromkeys(g for g in found if len(g) > 1)]
        return {str(name): ranks for name, ranks in enumerate(listed)}

    def step_of(self, rank, step):
        names = {ranks: name for name, ranks in self.groups.items()}
        data, tensor, pipe = (names.get(self.peers(rank, axis)) for axis in range(3))
        stage, stride = self.place(rank)[2], self.data * self.tensor
        before = rank - stride if stage else None
        after = rank + stride if stage < self.stages - 1 else None

        def messages(kind, peer, line):
            op = Op(kind, pipe, 512, peer, line)
            batch = Op("batch", pipe, line=line, parts=(op,))
            return [batch if self.batches_messages else op] * (peer is not None)

        def layer(line):
            ops = [Op("_all_gather_base", data, 256, line=line)] * bool(data and self.shards)
            ops += [Op("kernel", line=line + 1)]
            inner = [Op("all_reduce", tensor, 128, line=line + 2)] * bool(tensor)
            ops += (
                [Op("graph", line=line + 2, parts=tuple(inner))] if self.replays_graphs else inner
            )
            routed = Op("all_to_all", data, 64 + rank + step, line=line + 3)
            return ops + [routed] * bool(data and self.experts)

        ops = [Op("phase", parts="data"), Op("phase", parts="forward")]
        for _ in range(2):
            ops += [*messages("recv", before, 10), *layer(20), *messages("send", after, 30)]
        ops += [Op("phase", parts="backward")]
        for _ in range(2):
            ops += [*messages("recv", after, 40), *layer(50), *messages("send", before, 60)]
        kind = "_reduce_scatter_base" if self.shards else "all_reduce"
        for bucket in (2048, 4096) if data else ():
            ops += [Op(kind, data, bucket, line=70, overlaps=True), Op("kernel", line=70)]
        ops += [Op("join", line=70), Op("phase", parts="optimizer")]
        ops += [Op("all_reduce", size=1, line=80), Op("kernel", line=81)]
        return [*ops, *[Op("item", line=90)] * (step % self.syncs_every == 0), Op("step")]


@dataclass(frozen=True)
class Job:
    layout: Layout
    fault: str | None
    culprits: tuple[int, ...] = ()
    settings: Settings = Settings()  # noqa: RUF009
    seed: int = 0
    faulty_step: int = FAULTY_STEP

    def start(self):
        """A cluster that has not run yet."""
        cut = set()
        programs = [self._program(rank, cut) for rank in range(self.layout.size)]
        return Cluster(self.layout.groups, programs, self.settings, FakeClock(), cut)

    def hung(self):
        cluster = self.start()
        for _ in range(self.faulty_step + 40):
            cluster.run()
        return cluster

    def grade(self, report):
        """A verdict that names only some of the culprits is undecided, and never right."""
        cause, culprits = (report.cause, report.culprits) if report else ("unknown", ())
        guilty = set() if self.fault == "link" else set(self.culprits)
        if self.fault == "kernel" and culprits and "with nothing pending" in report.message:
            cause = "device"  # A dump does not show what such a rank's host waits for.
        if not set(culprits) <= guilty or (culprits and cause != CAUSES[self.fault]):
            return "wrong"
        is_right = set(culprits) == guilty and (guilty or cause in ("link", "collective"))
        return "right" if is_right else "undecided"

    def _program(self, rank, cut):
        for step in itertools.count(1):
            ops = self.layout.step_of(rank, step)
            is_due = step == self.faulty_step and rank in self.culprits
            yield from self._with_fault(ops, cut) if is_due else ops

    def _with_fault(self, ops, cut):
        choose = random.Random(self.seed).choice
        if self.fault == "link":
            cut.add(frozenset(self.culprits))
            return ops
        if self.fault in ("host", "kernel"):
            kind = "sleep" if self.fault == "host" else "endless kernel"
            # Two culprits both get there only if neither needs the other first.
            at = 1 if len(self.culprits) > 1 else choose(range(1, len(ops)))
            return [*ops[:at], Op(kind, line=99), *ops[at:]]
        at = choose([at for at, op in enumerate(ops) if op.kind in _CALLS])
        instead = {
            "dying GPU": [Op("fail in next call"), ops[at]],
            "skip": [],
            "extra": [Op("broadcast", ops[at].group, 8, line=99), ops[at]],
            "size": [ops[at]._replace(size=ops[at].size + 1)],
        }
        return [*ops[:at], *instead[self.fault], *ops[at + 1 :]]


def random_job(seed):
    draw = random.Random(seed)

    def chance(share):
        return draw.random() < share

    layout = Layout(1)
    while not 1 < layout.size <= 8:
        layout = Layout(
            *(draw.choice(sizes) for sizes in ((1, 2, 3, 4), (1, 1, 2, 4), (1, 1, 2, 4))),
            *map(chance, (0.5, 0.2, 0.5, 0.1)),
            syncs_every=draw.choice((1, 1, 3, 1000)),
        )
    settings = Settings(*map(chance, (0.9, 0.5, 0.2, 0.15, 0.3)), draw.choice((24, 64, 200)))
    fault = FAULTS[seed % len(FAULTS)]
    count = 2 if fault == "link" or (fault in ("host", "kernel") and chance(0.3)) else 1
    count = count if fault == "link" else min(count, layout.size - 1)
    return Job(layout, fault, tuple(sorted(draw.sample(range(layout.size), count))), settings, seed)
