"""Rank 1 has a slow loader. Once that is found, it hangs until that is found too."""

import os
import time
from pathlib import Path

import torch

from tests.integrations.transformers.common import Hooks, Rows, adapter, tiny_trainer
from tests.support.waiting import wait_until

monitor = adapter.TimeMonitor(stall_seconds=2.0, stall_factor=2.0)
SLOW, HUNG = Path("slow"), Path("hung")


def has_named_the_hang():
    return any("in hang" in path.read_text() for path in Path().rglob("stalls/*.txt"))


def hang():
    wait_until(has_named_the_hang)
    HUNG.touch()


def fetch():
    if os.environ["RANK"] == "1":
        time.sleep(0.2)
        if SLOW.exists():
            hang()


def step_ends(state, control):
    if state.global_step > 12 and any(a.kind == "straggler" for a in monitor.progress.alerts):
        SLOW.touch()
    done = torch.tensor(int(HUNG.exists()))
    torch.distributed.broadcast(done, 1)
    control.should_training_stop |= bool(done)


callbacks = [Hooks(on_step_end=step_ends), monitor, adapter.DistProfiler()]
tiny_trainer(callbacks, Rows(600, fetch), ddp_backend="gloo", logging_steps=1).train()
torch.distributed.destroy_process_group()
