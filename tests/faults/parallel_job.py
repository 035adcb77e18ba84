"""`python -m tests.faults.parallel_job FOLDER DEVICE LAYOUT/HOW/RANKS...` on four ranks.

Each fault lasts until its verdict is written, so that one job can have many.
"""

import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from stepwatch.integrations.loop import TimeMonitor, track
from tests.faults.parallel import FAULTY_STEP, WORLD_SIZE, Case
from tests.faults.traps import STALL_SECONDS

_PATIENCE_SECONDS = 60
armed = {}


def spring(place):
    armed.pop(place, lambda: None)()


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(context, rows):
        spring("forward")
        return rows.clone()

    @staticmethod
    def backward(context, gradient):
        spring("backward")
        return gradient


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16, device=DEVICE), nn.Linear(16, 8, device=DEVICE)

    def forward(self, rows):
        return Gate.apply(self.down(self.up(rows)))


def blocks():
    return nn.Sequential(Block(), Block())


def plain(model):
    return lambda rows: model(rows).sum().backward()


def split(model, mesh):
    from torch.distributed.tensor import parallel

    for block in model:
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, mesh, plan)
    return model


def sharded(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model


def staged(model, mesh):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    index, stages = mesh.get_local_rank(), mesh.size()
    stage = PipelineStage(model, index, stages, DEVICE, group=mesh.get_group())
    schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
    return lambda rows: schedule.step(*[rows] * (index == 0), target=rows)


def step_of(layout):
    if "+" not in layout:
        mesh = init_device_mesh(DEVICE.type, (WORLD_SIZE,))
    else:
        mesh = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("outer", "inner"))
    return {
        "DDP": lambda: plain(nn.parallel.DistributedDataParallel(blocks())),
        "FSDP2": lambda: plain(sharded(blocks(), mesh)),
        "tensor": lambda: plain(split(blocks(), mesh)),
        "pipeline": lambda: staged(blocks(), mesh),
        "FSDP2+tensor": lambda: plain(sharded(split(blocks(), mesh["inner"]), mesh["outer"])),
        "pipeline+FSDP2": lambda: staged(sharded(blocks(), mesh["inner"]), mesh["outer"]),
    }[layout]()


def train(case, step, folder, side_group):
    def until_the_verdict():
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not any(folder.glob("stalls/*.json")) and time.monotonic() < deadline:
            time.sleep(0.1)

    def lone_collective():
        dist.barrier(side_group)

    def busy_gpu():
        torch.cuda._sleep(int(2e9 * 5 * STALL_SECONDS))

    # The others join the lone collective late, from a thread, and so free the culprit.
    rescuer = threading.Thread(target=lambda: (until_the_verdict(), lone_collective()))
    is_culprit = dist.get_rank() in case.ranks
    with track(TimeMonitor(stall_seconds=STALL_SECONDS, output_dir=folder)) as run:
        for number in run.train(range(1, FAULTY_STEP + 3)):
            if number == FAULTY_STEP and is_culprit:
                fault = {"collective": lone_collective, "kernel": busy_gpu}.get(case.how)
                armed[case.place] = fault or until_the_verdict
            elif number == FAULTY_STEP and case.how == "collective":
                rescuer.start()
            spring("start")
            step(torch.ones(4, 8, device=DEVICE))
            loss = torch.ones(1, device=DEVICE)
            dist.all_reduce(loss)
            loss.item()


if __name__ == "__main__":
    root, device, *names = sys.argv[1:]
    DEVICE = torch.device("cuda:0" if device == "cuda" else "cpu")
    if device == "cuda":
        # NCCL refuses two ranks on one GPU of one host.
        os.environ.update(NCCL_HOSTID=f"host{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
        os.environ.update(LOCAL_RANK="0", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    steps, side_group = {}, dist.new_group(backend="gloo")
    for index, case in enumerate(map(Case.parse, names)):
        if case.layout not in steps:
            steps[case.layout] = step_of(case.layout)
        train(case, steps[case.layout], Path(root, str(index)), side_group)
    dist.barrier()
    dist.destroy_process_group()
