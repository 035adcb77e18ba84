"""Loaders and callbacks that the monitor's Lightning tests share."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(torch.ones(self.batches, 2, 4))


class ShorterThanItSays(Stream):
    def __init__(self, batches, claims):
        super().__init__(batches)
        self.claims = claims

    def __len__(self):
        return self.claims


def unsized(batches):
    return DataLoader(Stream(batches), batch_size=None)


class Watcher(pl.Callback):
    """Listed after the monitor, it keeps the monitor's Progress at the start and at each batch."""

    def __init__(self, monitor):
        self.monitor = monitor
        self.at_start = None
        self.seen = []
        self.at_train_batches = []

    def on_train_start(self, trainer, module):
        self.at_start = self.monitor.progress

    def on_train_batch_end(self, trainer, *_):
        self.seen.append(self.monitor.progress)
        self.at_train_batches.append(self.seen[-1])

    def on_validation_batch_end(self, trainer, *_, **__):
        if not trainer.sanity_checking:
            self.seen.append(self.monitor.progress)

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    @property
    def percents(self):
        return [progress.percent for progress in self.seen]
