"""A healthy two-rank Lightning job with default settings, beside other work. It must raise nothing.

The load is one busy process per core, each of which works and rests for random spans. The job
has noisy steps, a loader worker, validations, checkpoints and a profile window every 2,000 steps.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support.ranks import Process, run_ranks

LOAD = """
import random, time
while True:
    until = time.monotonic() + random.uniform(0.2, 20)
    while time.monotonic() < until:
        pass
    time.sleep(random.uniform(0.2, 10))
"""
ALERTS = ("stall", "culprit", "straggler", "imbalance", "pauses", "slowdown", "data_bound")


def train(seconds):
    import torch

    from stepwatch import DistProfiler, TimeMonitor
    from tests.support.training import TinyModel, loader, quiet_trainer

    class Noisy(TinyModel):
        def __init__(self):
            super().__init__()
            widths = (4, 512), (512, 512), (512, 1)
            self.layers = torch.nn.Sequential(*(torch.nn.Linear(*each) for each in widths))

        def forward(self, batch):
            return self.layers(batch.repeat(random.randint(150, 350), 1)).tanh()

    trainer = quiet_trainer(
        callbacks=[TimeMonitor(), DistProfiler(skip_first_wait=True, wait=1995, repeat=0)],
        strategy="ddp",
        devices=2,
        max_epochs=-1,
        max_time={"seconds": seconds},
        enable_checkpointing=True,
        num_sanity_val_steps=2,
    )
    trainer.fit(Noisy(), loader(600, num_workers=1), loader(60))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    seconds = parser.parse_args().seconds
    if "RANK" in os.environ:
        return train(seconds)
    with tempfile.TemporaryDirectory() as root, ExitStack() as load:
        for _ in range(os.cpu_count()):
            load.enter_context(Process([sys.executable, "-c", LOAD]))
        began = time.monotonic()
        arguments = ["-m", "benchmarks.healthy_run", "--seconds", seconds]
        outcomes = run_ranks(arguments, cwd=root, timeout=seconds + 300)
        logs = Path(root).rglob("rank-*.jsonl")
        events = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
        windows = json.loads(next(Path(root).rglob("analysis.json")).read_text())["windows"]
    alerts = [event["message"] for event in events if event["kind"] in ALERTS]
    faults = [line for outcome in outcomes for line in outcome.having("training goes on")]
    steps = max(event["train_step"] for event in events if event["kind"] == "pace")
    print(f"{steps:,} steps in {time.monotonic() - began:.0f} s, and {len(alerts)} alerts")
    print("verdicts of its profile windows:", *(window["verdict"]["kind"] for window in windows))
    print(*alerts, *faults, sep="\n")
    return bool(alerts or faults)


if __name__ == "__main__":
    sys.exit(main())
