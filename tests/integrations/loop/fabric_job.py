"""Two Fabric ranks, of which rank 1 has a slow loader. They train until they are told so."""

import time

import torch
from lightning.fabric import Fabric

from stepwatch.integrations.loop import DistProfiler, TimeMonitor, track

fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
model = torch.nn.Linear(4, 4)
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.01))


def batches():
    while True:
        time.sleep(0.15 * fabric.global_rank)
        yield torch.ones(2, 4)


monitor = TimeMonitor()
with track(monitor, DistProfiler(), model=model) as run:
    for step, batch in enumerate(run.train(batches())):
        fabric.backward(model(batch).square().mean())
        optimizer.step()
        told = any(alert.kind == "straggler" for alert in monitor.progress.alerts)
        if step > 12 and fabric.broadcast(told or step == 400):
            break
torch.distributed.destroy_process_group()
