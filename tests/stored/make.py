"""Makes a release's stored files: run it in an empty folder that is named for the version.

Two ranks train with a slow loader and one hang. report.html is left out, since nothing reads it.
"""

import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, IterableDataset

from stepwatch import DistProfiler, TimeMonitor

EPOCH_STEPS = 20


class Stream(IterableDataset):
    """Unsized, so that the checkpoint holds a learned length."""

    fetched = 0

    def __iter__(self):
        for _ in range(EPOCH_STEPS):
            self.fetched += 1
            if torch.distributed.get_rank() == 1:
                time.sleep(4 if self.fetched == 50 else 0.05)
            yield torch.ones(4)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    trainer = pl.Trainer(
        callbacks=[
            TimeMonitor(stall_seconds=2, output_dir="run"),
            DistProfiler(export_type=["text", "db"], output_dir="run"),
            pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=45),
        ],
        accelerator="cpu",
        strategy="ddp",
        devices=2,
        max_epochs=3,
        logger=False,
    )
    trainer.fit(Model(), DataLoader(Stream()))
    if trainer.is_global_zero:
        Path("run/report.html").unlink()
