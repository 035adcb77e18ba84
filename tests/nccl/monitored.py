"""The real watchdog, link and verdict on simulated GPUs. Only torch and threads are replaced."""

import os
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch.distributed as dist

from stepwatch.analysis.hangs.diagnose import diagnose
from stepwatch.common.errors import InputError
from stepwatch.runtime.pytorch import collectives, flight_recorder
from stepwatch.runtime.ranks import membership
from stepwatch.runtime.ranks.link import RankLink
from stepwatch.runtime.stalls import examination, stacks
from stepwatch.runtime.stalls.local_rank import ThisRank
from stepwatch.runtime.stalls.timer import Limits
from stepwatch.runtime.stalls.watch import StallWatch
from stepwatch.runtime.steps.recorder import Recorder
from tests.support.simulated import SimulatedBackend

LIMITS = Limits(stall_seconds=3.0, stall_factor=2.0, grace_seconds=8.0)
_TICK = 0.3
_NO_WORK = SimpleNamespace(look=lambda *_: None, seen_within=lambda _: None)


class GpuBackend(SimulatedBackend):
    def __init__(self, host, store):
        super().__init__(host.rank, len(host.cluster.hosts), store)
        self._host = host

    def glance(self, frames):
        return collectives.glance(frames)

    def recorded_calls(self, thread, calendar):
        return collectives.recorded_calls(thread, calendar)

    def device_state(self):
        return "idle" if self._host.is_idle else "busy"


class WatchedHost:
    """It is its own `Run`, and the run's folder."""

    helper = SimpleNamespace(heard=lambda: None, tell=lambda *_, **__: None)
    is_local = False

    def __init__(self, host, store, reports):
        clock = host.cluster.clock
        self.host, self.findings, self.backend = host, [], GpuBackend(host, store)
        self.rank, self.world_size = host.rank, self.backend.world_size
        shared = self.backend.shared_store()
        self.id, _ = membership.agree_on_run(shared, shared, "open", self.rank)
        self.link = RankLink(self.backend, self.id, "open", clock)
        recorder = Recorder(clock)
        recorder.device_behind_since = lambda: host.marks[0][0] if host.marks else None
        host.on_mark = lambda label: recorder.end_step() if label == 1 else recorder.enter(label)
        local = ThisRank(self.backend, f"node{self.rank}", recorder, LIMITS)
        local._watch = lambda process: _NO_WORK
        self.folder, self.url = self, str
        self.writer = SimpleNamespace(
            call=lambda job, seconds: reports.append(job()) or reports[-1]
        )
        self.watch = StallWatch(self, self, local, "log")

    def later(self, job):
        pass

    def report(self, finding, output, aloud):
        self.findings.append(finding)


def _frame(file, function, line, **variables):
    code = compile("pass", file, "exec").replace(co_name=function)
    return SimpleNamespace(f_code=code, f_lineno=line, f_locals=variables)


def _frames_of(host):
    """Innermost first."""
    op, frames = host.op, [_frame("/job/train.py", "train", host.op.line)]
    if op.kind == "batch":
        return [_frame("/env/site-packages/torch/distributed/pipe.py", "_wait", 1), *frames]
    if host.awaits is not None and op.kind != "item":
        file = "/env/site-packages/torch/distributed/distributed_c10d.py"
        ends = {"group": SimpleNamespace(group_name=op.group), "dst": op.peer, "src": op.peer}
        return [_frame(file, op.kind.lstrip("_"), 1, **ends), *frames]
    return frames


@contextmanager
def _as_torch(cluster, turn):
    """torch answers for the host whose turn it is."""

    def recorders(suffix):
        return {"nccl": turn[0].as_json if suffix else turn[0].pickled}

    def groups():
        return [
            SimpleNamespace(group_name=name, ranks=ranks, _device_types=())
            for name, ranks in turn[0].groups.items()
        ]

    with ExitStack() as patches:
        for owner, name, value in (
            (flight_recorder, "_recorders", recorders),
            (flight_recorder, "backends_in_use", lambda: {"nccl"}),
            (collectives, "process_groups", groups),
            (dist, "get_process_group_ranks", lambda group: group.ranks),
            (stacks, "frames_of", lambda thread: _frames_of(turn[0])),
            (examination, "time", _wall_clock(cluster.clock)),
        ):
            patches.enter_context(patch.object(owner, name, value))
        blocks = {"TORCH_NCCL_BLOCKING_WAIT": str(int(cluster.settings.blocks))}
        patches.enter_context(patch.dict(os.environ, blocks))
        yield


def _wall_clock(clock):
    return SimpleNamespace(time=clock, time_ns=lambda: int(clock() * 1e9))


def watch(job, seconds=25.0):
    """The first verdict, or None, and every rank's findings up to then."""
    cluster, store, reports = job.start(), dist.HashStore(), []
    turn = cluster.hosts[:1]
    with _as_torch(cluster, turn):
        ranks = [WatchedHost(host, store, reports) for host in cluster.hosts]
        for _ in range(round(seconds / _TICK)):
            cluster.run()
            cluster.clock.advance(_TICK)
            for rank in ranks:
                turn[0] = rank.host
                rank.watch.check()
                rank.link.exchange()
            if reports:
                break
    return next(iter(reports), None), [finding for rank in ranks for finding in rank.findings]


def write_dumps(cluster, folder, only_active=False):
    Path(folder).mkdir(exist_ok=True)
    for host in cluster.hosts:
        Path(folder, f"nccl_trace_rank_{host.rank}").write_bytes(
            host.pickled(True, True, only_active)
        )


def diagnosed(job, only_active=False):
    """The verdict from the dumps alone, or None where they are empty."""
    with tempfile.TemporaryDirectory() as folder:
        write_dumps(job.hung(), folder, only_active)
        try:
            return diagnose(folder).report
        except InputError:
            return None
