"""Lightning on two CPU processes: progress, ETA, stalls, stragglers and a profile's verdict."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from stepwatch import DistProfiler, TimeMonitor


class Autoencoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = torch.nn.Linear(256, 64), torch.nn.Linear(64, 256)

    def training_step(self, batch):
        return (self.decode(self.encode(batch).relu()) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    monitor = TimeMonitor(update_progress_callback=lambda percent: print(f"{int(percent)}% done"))
    trainer = pl.Trainer(
        callbacks=[monitor, DistProfiler()],
        accelerator="cpu",
        strategy="ddp",
        devices=2,
        max_epochs=3,
        enable_progress_bar=False,
    )
    trainer.fit(Autoencoder(), DataLoader(torch.randn(3200, 256), batch_size=32))
