"""Two plain DDP ranks. Rank 1 is slow in one phase after another; each prints what it measured."""

import json
import time

import numpy as np
import torch
import torch.distributed as dist
from msgspec.structs import asdict

from stepwatch.runtime.pytorch.model_hooks import watch_model
from stepwatch.runtime.run.loop import Loop
from stepwatch.runtime.run.run import Member, run_of
from stepwatch.runtime.steps.recorder import Recorder
from stepwatch.runtime.stragglers.watch import PaceWatch
from tests.support.waiting import wait_until

DELAY = 0.08


class Pause(torch.nn.Module):
    def __init__(self, pause):
        super().__init__()
        self.pause = pause

    def forward(self, rows):
        self.pause("forward")
        rows.register_hook(lambda _: self.pause("backward"))
        return rows


def train(slow_phase):
    def pause(phase):
        if phase == slow_phase and dist.get_rank() == 1:
            time.sleep(DELAY)

    nn = torch.nn
    layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), Pause(pause), nn.Linear(8, 1))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    recorder, alerts, steps = Recorder(), [], []
    run = run_of(Loop(owner=recorder, framework="test"))
    run.join(member := Member())
    pace = PaceWatch(run.link, run.host, alerts.append, time.monotonic)
    member.tick, member.tick_seconds = lambda: pace.exchange(recorder.position()), 0.1
    unhook = watch_model(recorder, model, mark_phases=True)
    for _ in range(40):
        recorder.enter("data")
        pause("data")
        model(torch.randn(4, 4)).sum().backward()
        optimizer.step()
        recorder.end_step()
        new, _ = recorder.drain()
        steps += new
        pace.add(new, 0.0, False)
    if run.rank == 0:
        wait_until(lambda: alerts, "an alert", seconds=30)
    dist.barrier()
    unhook()
    run.leave(member, lambda output: None)
    return {
        "alerts": [[alert.kind, alert.ranks, alert.phase] for alert in alerts],
        "phases": np.median([step.phases for step in steps], axis=0).tolist(),
        "waited": np.median([step.waited for step in steps], axis=0).tolist(),
        "communication": asdict(recorder.communication),
        "free_comm_hook": model.register_comm_hook(None, passing_hook) is None,
    }


def passing_hook(state, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = {phase: train(phase) for phase in ("data", "forward", "backward")}
    print("RESULT", json.dumps(results), flush=True)
    dist.barrier()
    dist.destroy_process_group()
