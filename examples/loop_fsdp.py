"""A loop in torchtitan's style, under FSDP: torchrun --nproc-per-node 2 examples/loop_fsdp.py

It takes all the batches of an optimizer step from an endless stream, and then trains on them.
"""

import itertools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from stepwatch.integrations.loop import TimeMonitor, track

STEPS, ACCUMULATE = 10, 2
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Linear(64, 16), torch.nn.Tanh())
fully_shard(model[0], mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
stream = (torch.randn(8, 16) for _ in itertools.count())

with track(TimeMonitor(), model=model, steps=STEPS, accumulate=ACCUMULATE) as run:
    batches = run.train(stream)
    for _step in range(STEPS):
        for batch in [next(batches) for _ in range(ACCUMULATE)]:
            (model(batch) - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

dist.destroy_process_group()
