"""A hand-written loop. Run it alone, or with: torchrun --nproc-per-node 2 examples/loop.py"""

import os

import torch
from torch.utils.data import DataLoader

from stepwatch.integrations.loop import DistProfiler, TimeMonitor, track

model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 16))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(torch.randn(160, 16), batch_size=8)
val_loader = DataLoader(torch.randn(40, 16), batch_size=8)

with track(TimeMonitor(), DistProfiler(), model=model, epochs=3) as run:
    for _epoch in range(3):
        for batch in run.train(loader):
            optimizer.zero_grad()
            (model(batch) - batch).square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            losses = [(model(batch) - batch).square().mean() for batch in run.evaluate(val_loader)]

if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
