"""A tiny Lightning model, its data and a quiet Trainer."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader


class TinyModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))

    def forward(self, batch):
        return self.layers(batch)

    def training_step(self, batch, batch_idx):
        return self(batch).square().mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch).square().mean()

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def loader(batches, **options):
    rows = torch.randn(2 * batches, 4, generator=torch.Generator().manual_seed(0))
    return DataLoader(rows, batch_size=2, **options)


def quiet_trainer(trainer_class=pl.Trainer, **options):
    quiet = {
        "accelerator": "cpu",
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "logger": False,
        "num_sanity_val_steps": 0,
    }
    return trainer_class(**{**quiet, **options})
