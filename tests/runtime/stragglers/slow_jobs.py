"""`slow_jobs.py FOLDER LAYOUT:CAUSE...` on four ranks: a run of each, until its line has come."""

import faulthandler
import gc
import random
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import stepwatch
from stepwatch.integrations.loop import TimeMonitor, track

SECONDS, PAUSE_SECONDS = 0.02, 0.2
HEALTHY_STEPS, MOST_STEPS = 26, 600
PAUSE_EVERY = 12
pace = [1.0]


class Work(torch.autograd.Function):
    @staticmethod
    def forward(context, rows, seconds):
        context.seconds = seconds * pace[0] / 2
        time.sleep(context.seconds)
        return rows.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(context.seconds)
        return gradient, None


class Block(nn.Module):
    def __init__(self, seconds=SECONDS):
        super().__init__()
        self.up, self.down, self.seconds = nn.Linear(8, 16), nn.Linear(16, 8), seconds

    def forward(self, rows):
        return self.down(Work.apply(self.up(rows), self.seconds))


def plain(model):
    return model, lambda rows: model(rows).sum().backward()


def ddp():
    return plain(nn.parallel.DistributedDataParallel(Block()))


def fsdp():
    from torch.distributed.fsdp import fully_shard

    return plain(fully_shard(Block(), mesh=init_device_mesh("cpu", (4,))))


def tensor():
    """Two pairs, each of which splits a replica. A slow rank's partner only waits for it."""
    from torch.distributed.tensor import parallel

    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), Block()
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, mesh["tp"], plan)
    return with_replicas(*plain(model), mesh["dp"].get_group())


def pipeline():
    """Ranks 2 and 3 are stage 1, as the mesh tells."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp")), Block(SECONDS / 2)
    group, index = mesh["pp"].get_group(), mesh["pp"].get_local_rank()
    stage = PipelineStage(model, index, 2, torch.device("cpu"), group=group)
    schedule = Schedule1F1B(stage, 2, nn.functional.mse_loss)

    def step(rows):
        schedule.step(target=rows) if index else schedule.step(rows)

    return with_replicas(model, step, mesh["dp"].get_group())


def own_pipeline():
    """The same, as only its sends and receives tell."""
    model, peer = Block(), (dist.get_rank() + 2) % 4

    def first(rows):
        output = model(rows)
        dist.send(output.detach(), peer)
        dist.recv(rows := rows.clone(), peer)
        output.backward(rows)

    def last(rows):
        dist.recv(rows, peer)
        model(rows.requires_grad_()).sum().backward()
        dist.send(rows.grad, peer)

    return model, first if peer > 1 else last


def with_replicas(model, step, group):
    def whole_step(rows):
        step(rows)
        dist.all_reduce(torch.ones(8), group=group)

    return model, whole_step


def batches(cause):
    for number in range(PAUSE_EVERY if cause == "restart" else MOST_STEPS):
        if cause in ("restart", "loader") and number % PAUSE_EVERY == (cause == "loader"):
            time.sleep(PAUSE_SECONDS)
        yield torch.randn(4, 8)


def pause(cause, run, number):
    if cause == "gc" and number % 32 == 8 * dist.get_rank():
        # It stands for a large heap.
        gc.callbacks.append(lambda phase, _: time.sleep(PAUSE_SECONDS * (phase == "start")))
        gc.collect(0)
        gc.callbacks.pop()
    if cause in ("checkpoint", "section") and number % 8 == 0:
        with run.checkpoint() if cause == "checkpoint" else stepwatch.section("upload"):
            time.sleep(PAUSE_SECONDS * (dist.get_rank() == 3))


def train(folder, layout, cause):
    rank, number, chance = dist.get_rank(), 0, random.Random(dist.get_rank())
    model, step = globals()[layout]()
    monitor = TimeMonitor(output_dir=f"{folder}/{layout}-{cause}")
    pace[0] = 4 if (cause, rank) == ("straggler", 1) or (cause == "stage" and rank > 1) else 1
    with track(monitor, model=model) as run:
        while True:
            for rows in run.train(batches(cause)):
                number += 1
                if cause == "turns":
                    pace[0] = chance.choice([1, 1, 1, 6])
                step(rows)
                pause(cause, run, number)
                is_over = number >= (HEALTHY_STEPS if cause == "healthy" else MOST_STEPS)
                stops = torch.tensor(int(is_over or bool(monitor.progress.alerts)))
                dist.all_reduce(stops)
                if stops:
                    return


if __name__ == "__main__":
    dist.init_process_group("gloo")
    faulthandler.dump_traceback_later(200)
    for name in sys.argv[2:]:
        print("==", name, flush=True)
        train(sys.argv[1], *name.split(":"))
    dist.barrier()
    dist.destroy_process_group()
