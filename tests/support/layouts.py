"""Small jobs in each parallel layout, whose work is planted, so that the truth is known.

A layout takes the device, and returns its model and the function that trains on a batch.
"""

import os
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

_CYCLES_A_SECOND = 1.7e9


def join_the_job(device):
    if device.type == "cuda":
        # NCCL refuses two ranks on one GPU of one host.
        os.environ.update(NCCL_HOSTID=f"host{os.environ['RANK']}", LOCAL_RANK="0")
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")


class Planted:
    """This rank's work in a step is `seconds_a_step`, half of it forward and half backward."""

    seconds_a_step = 0.0
    timers = []  # noqa: RUF012

    @classmethod
    def take(cls):
        """A function for each piece of work since the last call, which says how long it took."""
        timers, cls.timers = cls.timers, []
        return timers


@torch.library.custom_op("layouts::work", mutates_args=())
def work(rows: torch.Tensor, share: float) -> torch.Tensor:
    seconds = share * Planted.seconds_a_step
    if rows.is_cuda:
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        begin.record()
        torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND))
        end.record()
        Planted.timers.append(lambda: begin.elapsed_time(end) / 1000)
    else:
        began = time.monotonic()
        time.sleep(seconds)
        Planted.timers.append(lambda seconds=time.monotonic() - began: seconds)  # noqa: B008
    return rows.clone()


work.register_fake(lambda rows, share: torch.empty_like(rows))
work.register_autograd(
    lambda context, gradient: (work(gradient, context.share), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "share", inputs[1]),
)


class Block(nn.Module):
    def __init__(self, share):
        super().__init__()
        self.up, self.down, self.share = nn.Linear(8, 16), nn.Linear(16, 8), share

    def forward(self, rows):
        return rows + self.down(work(self.up(rows), self.share).relu())


def blocks(device, calls_a_step=1):
    return nn.Sequential(*(Block(1 / 4 / calls_a_step) for _ in range(2))).to(device)


def plain_step(model):
    return lambda rows: model(rows).square().mean().backward()


def ddp(device):
    model = nn.parallel.DistributedDataParallel(blocks(device).append(nn.BatchNorm1d(8).to(device)))
    return model, plain_step(model)


def ddp_untold(device):
    model, step = ddp(device)
    return model, step, None


def ddp_gather(device):
    model = nn.parallel.DistributedDataParallel(blocks(device))

    def step(rows):
        loss = model(rows).square().mean()
        dist.all_gather([torch.empty_like(loss) for _ in range(2)], loss.detach())
        loss.backward()

    return model, step


def compiled_ddp(device):
    model = torch.compile(ddp(device)[0], backend="aot_eager")
    return model, plain_step(model)


def fsdp(device):
    from torch.distributed.fsdp import fully_shard

    model, mesh = blocks(device), init_device_mesh(device.type, (2,))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model, plain_step(model)


def fsdp1(device):
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    policy = wrap.ModuleWrapPolicy({Block})
    model = FullyShardedDataParallel(blocks(device), auto_wrap_policy=policy, device_id=device)
    return model, plain_step(model)


def tensor(device, mesh=None):
    from torch.distributed.tensor import parallel

    model, mesh = blocks(device), mesh or init_device_mesh(device.type, (2,))
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    for block in model:
        parallel.parallelize_module(block, mesh, plan)
    return model, plain_step(model)


def compiled_tensor(device):
    model, step = tensor(device)
    model.compile(backend="aot_eager", fullgraph=True)
    return model, step


def fsdp_and_tensor(device):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    model, step = tensor(device, mesh["tp"])
    for part in (*model, model):
        fully_shard(part, mesh=mesh["dp"])
    return model, step


def pipeline(device):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model, rank = blocks(device, 2), dist.get_rank()
    schedule = Schedule1F1B(PipelineStage(model, rank, 2, device), 2, nn.functional.mse_loss)
    return model, lambda rows: schedule.step(target=rows) if rank else schedule.step(rows)


def own_calls(device):
    model, rank = blocks(device, 2), dist.get_rank()

    def step(rows):
        for wait in (
            lambda: dist.all_reduce(rows, async_op=True).get_future().wait(),
            lambda: dist.send(rows, 0) if rank else dist.recv(rows, 1),
        ):
            plain_step(model)(rows)
            wait()

    return model, step


def other_thread(device):
    """The training thread waits for no rank here, only for a thread that does."""
    model, group = blocks(device), dist.new_group(backend="gloo")

    def step(rows):
        plain_step(model)(rows)
        thread = threading.Thread(target=dist.barrier, args=(group,))
        thread.start()
        thread.join()

    return model, step
