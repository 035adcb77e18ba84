"""A real four-rank job that records one plain torch.profiler trace per scenario and rank."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function, schedule

HAS_FSDP = torch.__version__ >= "2.13"  # On a CPU.
DELAY = 0.4
STEPS = 4
ELEMENTS = 2**15


def record(name, step, shapes=True):
    """The trace runs on past the last step, as torch can lose the last collective's event."""
    folder = Path(sys.argv[1], name)
    folder.mkdir(exist_ok=True)
    with profile(
        activities=[ProfilerActivity.CPU],
        schedule=schedule(wait=0, warmup=2, active=STEPS, repeat=1),
        record_shapes=shapes,
        on_trace_ready=lambda done: done.export_chrome_trace(f"{folder}/{dist.get_rank()}.json"),
    ) as profiler:
        for index in range(2 + STEPS):
            step()
            if index == 1 + STEPS:
                time.sleep(0.3)
            profiler.step()


def delay(rank):
    if dist.get_rank() == rank:
        with record_function("planted"):
            time.sleep(DELAY)


def network():
    return nn.Sequential(*(nn.Linear(128, 128) for _ in range(4)))


def subgroups():
    rank, data = dist.get_rank(), torch.ones(ELEMENTS)
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]

    def pair_then_world():
        delay(3)
        dist.all_reduce(data, group=pairs[rank // 2])
        dist.all_reduce(data)

    def pairs_only():
        delay(3)
        dist.all_reduce(data, group=pairs[rank // 2])

    def send_in_pairs():
        delay(2)
        (dist.recv if rank % 2 else dist.send)(data, rank ^ 1, group=pairs[rank // 2])

    record("subgroups", pair_then_world)
    record("pairs-only", pairs_only)
    record("send-in-pairs", send_in_pairs)


def chain():
    rank, data = dist.get_rank(), torch.ones(ELEMENTS)

    def step():
        if rank > 0:
            dist.recv(data, rank - 1)
        delay(1)
        if rank < 3:
            dist.send(data, rank + 1)
        dist.barrier()

    record("chain", step)


def every_operation():
    data, gathered = torch.ones(ELEMENTS), torch.ones(4 * ELEMENTS)

    def step():
        delay(0)
        dist.broadcast(data, 0)
        dist.all_gather(list(gathered.chunk(4)), data)
        dist.all_to_all_single(torch.empty_like(data), data)
        dist.reduce(data, 1)
        dist.barrier()

    record("operations", step)


def out_of_step():
    """No call needs all ranks at once, so they drift a step apart."""
    rank, data, received = dist.get_rank(), torch.ones(ELEMENTS), torch.ones(ELEMENTS)

    def gather():
        delay(2)
        dist.gather(data, [data.clone() for _ in range(4)] if rank == 0 else None)

    def ring():
        delay(2)
        for each in dist.isend(data, (rank + 1) % 4), dist.irecv(received, (rank - 1) % 4):
            each.wait()

    for step in (gather, ring):
        record(step.__name__, step)
        dist.barrier()


def train(model, slow_rank):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        delay(slow_rank)
        optimizer.zero_grad()
        model(torch.randn(8, 128)).sum().backward()
        optimizer.step()

    return step


def ddp():
    model = nn.parallel.DistributedDataParallel(network(), bucket_cap_mb=0.05)
    record("ddp", train(model, 2))
    record("ddp-without-shapes", train(model, 0), shapes=False)


def fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = network(), init_device_mesh("cpu", (4,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    record("fsdp", train(model, 1))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for scenario in (ddp, *[fsdp] * HAS_FSDP, chain, every_operation, out_of_step, subgroups):
        scenario()
    dist.barrier()
    dist.destroy_process_group()
