"""What a callback adds to a Lightning step, and the monitor's memory over a million steps.

The cost is a hundredth of a step, and a machine's speed drifts by more. So two Trainers, one with
the callback and one with an empty one, take turns on one core, 50 steps at a time, and the CPU
times of their training threads are compared. The CPU time of the callback's other threads comes
from a fit of its own, since they would also work during the other Trainer's turns.
"""

import argparse
import contextlib
import io
import logging
import multiprocessing
import os
import tempfile
import time
import warnings

import lightning.pytorch as pl
import numpy as np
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

    def __init__(self, turns):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.turns = turns

    def training_step(self, batch, batch_idx):
        if batch_idx % BLOCK == 0:
            self.turns.send((time.thread_time(), time.process_time()))
            self.turns.recv()
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


def fit(name, turns, blocks, root):
    trainer = quiet_trainer(
        callbacks=[CALLBACKS[name]()],
        max_epochs=1,
        logger=DummyLogger(),
        enable_progress_bar=name == "TQDMProgressBar",
        default_root_dir=root,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(Smallest(turns), range(blocks * BLOCK))


def in_turns(names, blocks, root):
    """For each callback, the µs per step on its training thread and on all, after a warm-up."""
    forking, ends, processes = multiprocessing.get_context("fork"), [], []
    for name in names:
        ours, theirs = forking.Pipe()
        ends.append(ours)
        processes.append(
            forking.Process(target=fit, args=(name, theirs, blocks, root), daemon=True)
        )
        processes[-1].start()
    readings = [[end.recv() for end in ends]]
    for _ in range(blocks - 1):
        readings.append([end.send(None) or end.recv() for end in ends])
    for end, process in zip(ends, processes, strict=True):
        end.send(None)
        process.join(60)
    measured = np.array(readings[blocks // 3 :])
    return (measured[-1] - measured[0]) / ((len(measured) - 1) * BLOCK) * 1e6


def compare(rounds, blocks, root):
    pairs = np.array(
        [
            [in_turns(["empty callback", name], blocks, root)[:, 0] for name in CALLBACKS]
            for _ in range(rounds)
        ]
    )
    print(f"A step takes {np.median(pairs[:, :, 0]):.0f} µs. Medians of {rounds} rounds:")
    print(
        f"{'µs added per step':20}{'training thread':>17}{'(quartiles)':>16}{'other threads':>15}"
    )
    added = {}
    for name, (empty, own) in zip(CALLBACKS, pairs.transpose(1, 2, 0), strict=True):
        low, middle, high = np.percentile(own - empty, [25, 50, 75])
        ((alone, whole),) = in_turns([name], 2 * blocks, root)
        added[name] = middle + whole - alone
        print(f"{name:20}{middle:17.1f}{f'({low:.1f}, {high:.1f})':>16}{abs(whole - alone):15.1f}")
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
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as root:
        compare(2 if quick else 11, 75, root)
        memory(50_000 if quick else 1_000_000, root)


if __name__ == "__main__":
    main()
