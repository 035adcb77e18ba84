"""The main job on two ranks, with rank 1's loader slowed. The argument is Lightning's strategy."""

import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

from stepwatch import DistProfiler, TimeMonitor
from tests.support.training import TinyModel, quiet_trainer

DELAY_SECONDS = 0.5


class SlowOnRankOne(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        if torch.distributed.get_rank() == 1:
            time.sleep(DELAY_SECONDS)
        return torch.ones(4)


class Model(TinyModel):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        print("batch ended at", time.monotonic(), flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "ddp":
        callbacks = [TimeMonitor(), DistProfiler()]
        steps = 11
    else:
        options = {"skip_first": 0, "warmup": 1, "active": 2}
        callbacks = [
            DistProfiler(on_trace_ready=lambda path: Path(f"{path}.seen").touch(), **options)
        ]
        steps = 3
    trainer = quiet_trainer(callbacks=callbacks, strategy=sys.argv[1], devices=2, max_steps=steps)
    trainer.fit(Model(), DataLoader(SlowOnRankOne()))
