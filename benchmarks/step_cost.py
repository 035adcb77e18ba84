"""What a callback adds to a Lightning step, and the monitor's memory over a million steps.

Short fits alternate between the callbacks, so that a drift of the machine meets all alike. The
training thread's CPU time is taken over blocks of 50 steps, each with one logging step. The CPU
time of all other threads is added, from the first block to the last.
"""

import argparse
import contextlib
import io
import logging
import random
import statistics
import tempfile
import time
import warnings
from itertools import pairwise

import lightning.pytorch as pl
import psutil
import torch
from lightning.pytorch.callbacks import ThroughputMonitor, TQDMProgressBar
from lightning.pytorch.loggers.logger import DummyLogger

from stepwatch import TimeMonitor
from stepwatch.integrations import loop
from tests.support.training import quiet_trainer

BLOCK = 50
CALLBACKS = {
    "empty callback": pl.Callback,
    "TimeMonitor": TimeMonitor,
    "ThroughputMonitor": lambda: ThroughputMonitor(batch_size_fn=lambda batch: 1),
    "TQDMProgressBar": TQDMProgressBar,
}


class Smallest(pl.LightningModule):
    flops_per_batch = 1

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.readings = []

    def training_step(self, batch, batch_idx):
        if batch_idx % BLOCK == 0:
            self.readings.append((time.thread_time(), time.process_time()))
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


def fit(callback, steps, root):
    """Microseconds per step on the training thread, and on all others."""
    model = Smallest()
    trainer = quiet_trainer(
        callbacks=[callback],
        max_epochs=1,
        logger=DummyLogger(),
        enable_progress_bar=isinstance(callback, TQDMProgressBar),
        default_root_dir=root,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(model, train_dataloaders=range(steps))
    own, whole = zip(*model.readings[2:], strict=True)
    blocks = [(later - earlier) / BLOCK for earlier, later in pairwise(own)]
    others = (whole[-1] - whole[0] - own[-1] + own[0]) / (len(blocks) * BLOCK)
    return statistics.median(blocks) * 1e6, others * 1e6


def compare(rounds, steps, root):
    times = {name: [] for name in CALLBACKS}
    for turn in range(rounds):
        for name in random.Random(turn).sample(list(CALLBACKS), len(CALLBACKS)):
            times[name].append(fit(CALLBACKS[name](), steps, root))
    empty = times.pop("empty callback")
    print(f"A step with an empty callback: {statistics.median(own for own, _ in empty):.0f} µs")
    print(
        f"{'µs added per step':20}{'training thread':>17}{'(quartiles)':>16}{'other threads':>15}"
    )
    added = {}
    for name, taken in times.items():
        own = [mine[0] - base[0] for mine, base in zip(taken, empty, strict=True)]
        low, middle, high = statistics.quantiles(own, n=4)
        others = max(statistics.mean(each[1] for each in taken), 0)
        added[name] = middle + others
        print(f"{name:20}{middle:17.1f}{f'({low:.1f}, {high:.1f})':>16}{others:15.1f}")
    ratio = added["TimeMonitor"] / added["ThroughputMonitor"]
    print(f"TimeMonitor / ThroughputMonitor: {ratio:.2f} (target: at most 0.5)")


def memory(steps, root):
    process, sizes = psutil.Process(), []
    with loop.track(epochs=1, root=root) as run:
        for step in run.train(range(steps)):
            if step % 100 == 0:
                time.sleep(0.001)  # No real job does more than 100,000 steps a second.
            if step % (steps // 10) == steps // 10 - 1:
                sizes.append(process.memory_info().rss / 1e6)
    print(f"Resident MB after each tenth of {steps:,} steps:", *(f"{mb:.1f}" for mb in sizes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    warnings.simplefilter("ignore")
    for name in ("stepwatch", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        compare(4 if quick else 60, 1500, root)
        memory(50_000 if quick else 1_000_000, root)


if __name__ == "__main__":
    main()
