"""The ETA's error on the real clock, beside a plain rolling mean of the same batches.

The run has 5 epochs of 40 training and 20 validation steps, and a slow first step.
"""

import argparse
import logging
import statistics
import tempfile
import time
import warnings

from lightning.pytorch.callbacks import LambdaCallback

from stepwatch import TimeMonitor
from tests.support.training import TinyModel, loader, quiet_trainer

EPOCHS, TRAIN_STEPS, VAL_STEPS = 5, 40, 20
FIRST_STEP_SECONDS, STEP_SECONDS = 3.0, 0.05
SHOWN_STEPS = (5, 20, 50, 100, 180)


class Sleeper(TinyModel):
    def __init__(self, val_seconds):
        super().__init__()
        self.val_seconds = val_seconds

    def training_step(self, batch, batch_idx):
        time.sleep(STEP_SECONDS if self.global_step else FIRST_STEP_SECONDS)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        time.sleep(self.val_seconds)


def errors(val_seconds, root):
    """By training step: the error of our ETA, and that of the rolling mean."""
    monitor, seen = TimeMonitor(output_dir=root), []

    def note(*_):
        batches_left = monitor.total_steps - monitor.current_step
        seen.append((monitor.progress, monitor.average_step * batches_left))

    callbacks = [monitor, LambdaCallback(on_train_batch_end=note)]
    trainer = quiet_trainer(callbacks=callbacks, max_epochs=EPOCHS, num_sanity_val_steps=2)
    trainer.fit(Sleeper(val_seconds), loader(TRAIN_STEPS), loader(VAL_STEPS))
    whole = monitor.progress.elapsed_seconds
    return {
        at.train_step: [eta / (whole - at.elapsed_seconds) - 1 for eta in (at.eta_seconds, mean)]
        for at, mean in seen
    }


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    steps = "".join(f"{f'step {step}':>10}" for step in SHOWN_STEPS)
    print(f"{'validation step':17}{'ETA by':14}{steps}{'median':>9}{'worst from 5':>14}")
    for val_seconds in (STEP_SECONDS / 4, STEP_SECONDS, STEP_SECONDS * 2):
        with tempfile.TemporaryDirectory() as root:
            by_step = errors(val_seconds, root)
        for column, name in enumerate(("stepwatch", "rolling mean")):
            cells = "".join(f"{by_step[step][column]:+10.1%}" for step in SHOWN_STEPS)
            sizes = [abs(row[column]) for step, row in by_step.items() if step >= 5]
            summary = f"{statistics.median(sizes):9.1%}{max(sizes):14.1%}"
            print(f"{f'{val_seconds * 1000:g} ms':17}{name:14}{cells}{summary}", flush=True)


if __name__ == "__main__":
    main()
