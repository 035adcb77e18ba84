"""Lightning Fabric. Run it alone, or with: fabric run --devices 2 examples/fabric_loop.py"""

import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from torch.utils.data import DataLoader

from stepwatch.integrations.loop import DistProfiler, TimeMonitor, track

fabric = Fabric(loggers=CSVLogger("logs"))
model = torch.nn.Linear(16, 16)
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.01))
loader = fabric.setup_dataloaders(DataLoader(torch.randn(320, 16), batch_size=8))

with track(TimeMonitor(), DistProfiler(), model=model, epochs=2, root="logs") as run:
    for epoch in range(2):
        for batch in run.train(loader):
            optimizer.zero_grad()
            fabric.backward((model(batch) - batch).square().mean())
            optimizer.step()
        fabric.log_dict(run.figures(), step=epoch)
        with run.checkpoint():
            fabric.save("logs/last.ckpt", {"model": model})
fabric.logger.finalize("success")
