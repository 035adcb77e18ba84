"""One rank of the demo: an ordinary Lightning script with two faults planted in its data."""

import logging
import sys
import time
import warnings

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from stepwatch import DistProfiler, TimeMonitor

BATCH_SIZE = 64
BATCHES_PER_RANK = 40
CLASSES = 10
SLOW_RANK = 1
SECONDS_PER_SLOW_BATCH = 0.08
HANG_AT_BATCH = 90
HANG_SECONDS = 10


class Patterns(Dataset[tuple[Tensor, Tensor]]):
    """Noisy copies of ten random images."""

    def __init__(self, batches: int, faulty: bool) -> None:
        random = torch.Generator().manual_seed(0)
        originals = torch.randn(CLASSES, 1, 24, 24, generator=random)
        self.labels = torch.randint(CLASSES, (2 * batches * BATCH_SIZE,), generator=random)
        noise = torch.randn(len(self.labels), 1, 24, 24, generator=random)
        self.images = originals[self.labels] + 3 * noise
        self.faulty = faulty
        self.samples_read = 0

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        self.samples_read += 1
        if self.faulty and self.samples_read % BATCH_SIZE == 0:
            time.sleep(SECONDS_PER_SLOW_BATCH)  # A slow disk.
        if self.faulty and self.samples_read == HANG_AT_BATCH * BATCH_SIZE:
            time.sleep(HANG_SECONDS)  # A file server that does not answer.
        return self.images[index], self.labels[index]


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 24, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(24, 48, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(48 * 12 * 12, 64),
            nn.ReLU(),
            nn.Linear(64, CLASSES),
        )

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self.training_step(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def main(folder: str) -> None:
    # Lightning's advice on loggers and loader workers would bury what the demo shows.
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    trainer = pl.Trainer(
        callbacks=[
            TimeMonitor(log_seconds=6, stall_seconds=4, output_dir=folder),
            DistProfiler(output_dir=folder),
        ],
        accelerator="cpu",
        strategy="ddp",
        devices=2,
        max_epochs=4,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    training = Patterns(BATCHES_PER_RANK, faulty=trainer.global_rank == SLOW_RANK)
    validation = Patterns(10, faulty=False)
    trainer.fit(Classifier(), DataLoader(training, BATCH_SIZE), DataLoader(validation, BATCH_SIZE))


if __name__ == "__main__":
    main(sys.argv[1])
