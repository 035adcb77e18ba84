"""`layouts_job.py DEVICE LAYOUT...`: each layout with rank 1 three times as slow, on two ranks.

Each is trained without us and then with us. Each rank prints what was planted and measured.
"""

import faulthandler
import hashlib
import json
import os
import sys
import threading
import time

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from stepwatch.runtime.pytorch.model_hooks import watch_model
from stepwatch.runtime.steps.recorder import Recorder

STEPS, WARM_UP = 5, 2
DEVICE = torch.device("cuda:0" if "cuda" in sys.argv else "cpu")
SECONDS_A_BLOCK = 0.02 if DEVICE.type == "cuda" else 0.01  # Ranks that share a GPU take turns.
planted = []
is_planting = False


@torch.library.custom_op("layouts::work", mutates_args=())
def work(rows: torch.Tensor, seconds: float) -> torch.Tensor:
    seconds *= is_planting * (3 if dist.get_rank() == 1 else 1)
    if rows.is_cuda:
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        begin.record()
        torch.cuda._sleep(int(seconds * 1.7e9))
        end.record()
        planted.append(lambda: begin.elapsed_time(end) / 1000)
    else:
        began = time.monotonic()
        time.sleep(seconds)
        planted.append(lambda seconds=time.monotonic() - began: seconds)  # noqa: B008
    return rows.clone()


work.register_fake(lambda rows, seconds: torch.empty_like(rows))
work.register_autograd(
    lambda context, gradient: (work(gradient, context.seconds), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "seconds", inputs[1]),
)


class Block(nn.Module):
    def __init__(self, seconds):
        super().__init__()
        self.up, self.down, self.seconds = nn.Linear(8, 16), nn.Linear(16, 8), seconds

    def forward(self, rows):
        return rows + self.down(work(self.up(rows), self.seconds).relu())


def blocks(seconds=SECONDS_A_BLOCK / 2):
    return nn.Sequential(Block(seconds), Block(seconds)).to(DEVICE)


def plain_step(model):
    return lambda rows: model(rows).square().mean().backward()


def ddp():
    model = nn.parallel.DistributedDataParallel(blocks().append(nn.BatchNorm1d(8).to(DEVICE)))
    return model, plain_step(model)


def ddp_untold():
    model, step = ddp()
    return model, step, None


def ddp_gather():
    model = nn.parallel.DistributedDataParallel(blocks())

    def step(rows):
        loss = model(rows).square().mean()
        dist.all_gather([torch.empty_like(loss) for _ in range(2)], loss.detach())
        loss.backward()

    return model, step


def compiled_ddp():
    model = torch.compile(ddp()[0], backend="aot_eager")
    return model, plain_step(model)


def fsdp():
    from torch.distributed.fsdp import fully_shard

    model, mesh = blocks(), init_device_mesh(DEVICE.type, (2,))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model, plain_step(model)


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    policy = wrap.ModuleWrapPolicy({Block})
    model = FullyShardedDataParallel(blocks(), auto_wrap_policy=policy, device_id=DEVICE)
    return model, plain_step(model)


def tensor():
    from torch.distributed.tensor import parallel

    model, mesh = blocks(), init_device_mesh(DEVICE.type, (2,))
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    for block in model:
        parallel.parallelize_module(block, mesh, plan)
    return model, plain_step(model)


def compiled_tensor():
    model, step = tensor()
    model.compile(backend="aot_eager", fullgraph=True)
    return model, step


def pipeline():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model, rank = blocks(SECONDS_A_BLOCK / 4), dist.get_rank()
    schedule = Schedule1F1B(PipelineStage(model, rank, 2, DEVICE), 2, nn.functional.mse_loss)
    return model, lambda rows: schedule.step(target=rows) if rank else schedule.step(rows)


def own_calls():
    model, rank = blocks(SECONDS_A_BLOCK / 4), dist.get_rank()

    def step(rows):
        for wait in (
            lambda: dist.all_reduce(rows, async_op=True).get_future().wait(),
            lambda: dist.send(rows, 0) if rank else dist.recv(rows, 1),
        ):
            plain_step(model)(rows)
            wait()

    return model, step


def other_thread():
    """The training thread waits for no rank here, only for a thread that does."""
    model, group = blocks(), dist.new_group(backend="gloo")

    def step(rows):
        plain_step(model)(rows)
        thread = threading.Thread(target=dist.barrier, args=(group,))
        thread.start()
        thread.join()

    return model, step


def train(layout, is_watched):
    global is_planting
    torch.manual_seed(0)
    model, step, *told = layout()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    recorder, truth = Recorder(), []
    if is_watched:
        unhook = watch_model(recorder, told[0] if told else model, mark_phases=True)
    issued = dist.group.WORLD._get_sequence_number_for_group()
    for number in range(STEPS):
        is_planting = is_watched and number >= WARM_UP - 1
        recorder.enter("data")
        rows = torch.randn(4, 8, device=DEVICE)
        recorder.enter("other")
        step(rows)
        optimizer.step()
        optimizer.zero_grad()
        recorder.end_step()
        truth.append(planted[:])
        planted.clear()
    issued = dist.group.WORLD._get_sequence_number_for_group() - issued
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    recorder.enter("ending")
    steps = recorder.drain(final=True)[0][WARM_UP:]
    if is_watched:
        unhook()
    weights = (getattr(each, "_local_tensor", each).detach().cpu() for each in model.parameters())
    return {
        "weights": hashlib.sha1(b"".join(each.numpy().tobytes() for each in weights)).hexdigest(),
        "collectives": issued,
        "sees_waiting": recorder.sees_waiting,
        "communication": msgspec.to_builtins(recorder.communication),
        "estimates": sum(step.is_estimate for step in steps),
        "planted": np.median([sum(read() for read in each) for each in truth[WARM_UP:]]),
        "step": np.median([step.seconds for step in steps]),
        "waited": np.median([sum(step.waited) for step in steps]),
        "own": np.median([np.subtract(step.phases, step.waited) for step in steps], 0).tolist(),
    }


def subclasses_keep_torchs_methods_and_all_get_them_back():
    class Done(dist.Work):
        def wait(self):
            return super().wait.__func__

    class Group(dist.ProcessGroup):
        pass

    def methods():
        return vars(dist.Work)["wait"], vars(dist.ProcessGroup)["monitored_barrier"]

    wait, barrier = methods()
    unhooks = [watch_model(Recorder(), None) for _ in range(2)]
    assert Done().wait() is wait.__func__
    assert Group(0, 1).monitored_barrier.__func__ is barrier.__func__
    for unhook in unhooks:
        assert wait not in methods() and barrier not in methods()
        unhook()
    assert methods() == (wait, barrier)


if __name__ == "__main__":
    if DEVICE.type == "cuda":
        # NCCL refuses two ranks on one GPU of one host.
        os.environ.update(NCCL_HOSTID=f"host{os.environ['RANK']}", LOCAL_RANK="0")
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    for name in sys.argv[2:]:
        faulthandler.dump_traceback_later(60, exit=True)  # A hang says where it is.
        result = {"alone": train(globals()[name], False), **train(globals()[name], True)}
        print("RESULT", name, json.dumps(result), flush=True)
    subclasses_keep_torchs_methods_and_all_get_them_back()
    dist.barrier()
    dist.destroy_process_group()
