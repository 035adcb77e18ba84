"""Profile a long job now and then, keep only the newest traces, and get a verdict for each."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from stepwatch import DistProfiler


class Autoencoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(32, 8), torch.nn.ReLU(), torch.nn.Linear(8, 32)
        )

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.mse_loss(self.layers(batch), batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    profiler = DistProfiler(
        skip_first=10,
        wait=15,  # With 2 steps of warm-up and 3 recorded: a window every 20 steps.
        repeat=0,
        keep_last=2,
        export_type=["text", "db"],
        metadata={"model": "autoencoder", "batch_size": 16},
        on_trace_ready=lambda path: print("open in https://ui.perfetto.dev:", path),
    )
    trainer = pl.Trainer(
        callbacks=[profiler],
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Autoencoder(), DataLoader(torch.randn(1200, 32), batch_size=16))
