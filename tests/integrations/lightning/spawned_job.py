"""Two ranks under the old import name, started by the strategy that the argument names."""

import multiprocessing
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from stepwatch import TimeMonitor


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        loss = self.layer(batch).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    queue = multiprocessing.get_context("spawn").Queue()
    monitor = TimeMonitor(
        update_progress_callback=queue.put,
        sinks=[lambda progress: Path(f"heard-{torch.distributed.get_rank()}").touch()],
    )
    trainer = pl.Trainer(
        callbacks=monitor,
        accelerator="cpu",
        strategy=sys.argv[1],
        devices=2,
        max_epochs=2,
        log_every_n_steps=10,
        logger=pl.loggers.CSVLogger("."),
        enable_progress_bar=False,
    )
    trainer.fit(Model(), DataLoader(torch.ones(30, 4)), DataLoader(torch.ones(9, 4)))
    if trainer.is_global_zero:
        print("percents", *iter(lambda: queue.get(timeout=60), 100), "and 100")
    print("modules", "lightning.pytorch" in sys.modules)
