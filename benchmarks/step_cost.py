"""What a callback adds to a Lightning step: in one process, under DDP and under FSDP.

The cost is a hundredth of a step, and a machine's speed drifts by more. So two jobs, one with the
callback and one with an empty one, take turns on one core, a few steps at a time, and the CPU times
of their first ranks' training threads are compared. What stepwatch does beside that thread comes
from a job of its own, with steps of 100 ms.
"""

import argparse
import contextlib
import cProfile
import gc
import io
import logging
import multiprocessing
import os
import pstats
import tempfile
import threading
import time
import warnings

import lightning.pytorch as pl
import numpy as np
import psutil
import torch
import torch._dynamo  # Each forked job would import it.
from lightning.pytorch.callbacks import ThroughputMonitor
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from stepwatch import TimeMonitor
from stepwatch.integrations import loop
from tests.support.helpers import helpers_of
from tests.support.ranks import QUIET_ENVIRONMENT, store_environment, store_on_loopback
from tests.support.training import quiet_trainer

TURN, WARM_UP, LOG_EVERY = 10, 60, 50  # in steps
CORES = sorted(os.sched_getaffinity(0))
CALLBACKS = {
    "empty callback": pl.Callback,
    "TimeMonitor": TimeMonitor,
    "ThroughputMonitor": lambda: ThroughputMonitor(batch_size_fn=lambda batch: 1),
}
STRATEGIES = {
    "alone": lambda: "auto",
    "DDP": DDPStrategy,
    "FSDP": lambda: ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
}
FORKING = multiprocessing.get_context("fork")


class Smallest(pl.LightningModule):
    flops_per_batch = 1

    def __init__(self, at_each_step):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2, bias=False)
        self.at_each_step = at_each_step

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        self.at_each_step(batch_idx)
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


def fit(layout, name, steps, at_each_step, environment, root):
    os.environ.update(environment)
    os.sched_setaffinity(0, {CORES[-1 - int(environment.get("RANK", 0))]})
    trainer = quiet_trainer(
        callbacks=[CALLBACKS[name]()],
        strategy=STRATEGIES[layout](),
        devices=int(environment.get("WORLD_SIZE", 1)),
        max_epochs=1,
        logger=DummyLogger(),
        log_every_n_steps=LOG_EVERY,
        default_root_dir=root,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(Smallest(at_each_step), torch.ones(steps, 1, 2))


@contextlib.contextmanager
def job(layout, name, steps, at_each_step):
    """`at_each_step` has a function for rank 0, and one for rank 1."""
    environments = [{}]
    if layout != "alone":
        store = store_on_loopback()
        common = QUIET_ENVIRONMENT | store_environment(store) | {"TORCHELASTIC_RUN_ID": "cost"}
        common |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0"}
        environments = [common | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as ranks:
        processes = [
            FORKING.Process(target=fit, args=(layout, name, steps, action, environment, root))
            for action, environment in zip(at_each_step, environments, strict=False)
        ]
        for process in processes:
            process.start()
            ranks.callback(process.kill)
        yield
        for process in processes:
            process.join(60)


def receive(end):
    if not end.poll(300):
        raise TimeoutError("a job has stopped")
    return end.recv()


def in_turns(layout, turns):
    """For each callback, the training thread's µs a step in each stretch between two logs."""

    def take_turns(end):
        return lambda step: step % TURN or (end.send(time.thread_time()), end.recv())

    ends, count = [], WARM_UP // TURN + turns + 1
    with contextlib.ExitStack() as jobs:
        # Else gloo's threads may or may not push in before a wait, which moves a step by 20 µs.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        jobs.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        for name in CALLBACKS:
            ours, theirs = FORKING.Pipe()
            ends.append(ours)
            jobs.enter_context(job(layout, name, count * TURN, [take_turns(theirs), int]))
        readings = [[receive(end) for end in ends]]
        for _ in range(count - 1):
            readings.append([end.send(None) or receive(end) for end in ends])
        for end in ends:
            end.send(None)
    return np.diff(readings[-turns - 1 :: LOG_EVERY // TURN], axis=0) / LOG_EVERY * 1e6


def compare(layout, rounds, turns):
    times = np.array([in_turns(layout, turns) for _ in range(rounds)])
    of_rounds = np.median(times[..., 1:] - times[..., :1], axis=1)
    low, added, high = np.percentile(of_rounds, [25, 50, 75], axis=0)
    print(f"{layout}: a step takes {np.median(times[..., 0]):.0f} µs. Medians of {rounds} rounds:")
    for name, *figures in zip([*CALLBACKS][1:], added, low, high, strict=True):
        print("  {:20}adds {:.0f} µs (quartiles {:.0f}, {:.0f})".format(name, *figures))
    print(f"  ratio {added[0] / added[1]:.2f} (target: at most 0.5)", flush=True)


def cpu_seconds(task, is_thread):
    """By Linux's clock for that thread or process. /proc counts only in hundredths."""
    return time.clock_gettime(~task << 3 | (6 if is_thread else 2))


def cpu_seconds_beside_training():
    """Of this rank's stepwatch threads, also those that have ended, and of its helper process."""
    ours = {each.native_id for each in threading.enumerate() if each.name.startswith("stepwatch")}
    others = {each.id for each in psutil.Process().threads()} - ours
    threads = time.process_time() - sum(cpu_seconds(each, is_thread=True) for each in others)
    [helper] = helpers_of(os.getpid())
    return threads, cpu_seconds(helper.pid, is_thread=False), time.monotonic()


def beside_training(layout, steps):
    def sleep_and_read(end):
        def action(step):
            if step in (WARM_UP, WARM_UP + steps):
                end.send(cpu_seconds_beside_training())
            time.sleep(0.1)

        return action

    ours, theirs = zip(FORKING.Pipe(), FORKING.Pipe(), strict=True)
    with job(layout, "TimeMonitor", WARM_UP + steps + 1, map(sleep_and_read, theirs)):
        for rank, end in enumerate(ours[: 1 if layout == "alone" else 2]):
            threads, helper, wall = -np.subtract(receive(end), receive(end))
            shares = f"threads {threads / wall:.2%}, helper {helper / wall:.2%}"
            total = f"in all {(threads + helper) / wall:.2%} of a core (target: under 1%)"
            print(f"{layout}, rank {rank}, steps of 100 ms: {shares}, {total}", flush=True)


def profile(layout, steps):
    """These figures only rank the functions. `stand_in` has torch's own wait in its time."""
    profiler = cProfile.Profile()

    def action(step):
        if step == WARM_UP:
            profiler.enable()
        elif step == WARM_UP + steps:
            profiler.disable()
            stats = pstats.Stats(profiler).stats.items()
            rows = [(row[2], row[0], where) for where, row in stats if "/stepwatch/" in where[0]]
            for seconds, calls, (path, _, name) in sorted(rows, reverse=True)[:15]:
                figures = f"{seconds / steps * 1e6:6.1f} µs {calls / steps:5.2f} calls a step"
                os.write(1, f"{figures}  {os.path.basename(path)}: {name}\n".encode())

    print(f"{layout}: stepwatch's functions on the training thread", flush=True)
    with job(layout, "TimeMonitor", WARM_UP + steps + 1, [action, int]):
        pass


def memory(steps):
    process, sizes = psutil.Process(), []
    with tempfile.TemporaryDirectory() as root, loop.track(epochs=1, root=root) as run:
        for step in run.train(range(steps)):
            if step % 100 == 0:
                time.sleep(0.001)  # No real job does more than 100,000 steps a second.
            if step % (steps // 10) == steps // 10 - 1:
                sizes.append(process.memory_info().rss / 1e6)
    print(f"Resident MB after each tenth of {steps:,} steps:", *(f"{mb:.1f}" for mb in sizes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--layout", choices=STRATEGIES, action="append", help="by default all")
    parser.add_argument("--only", choices=["thread", "beside", "profile", "memory"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    gc.freeze()  # One full collection of torch's objects costs as much as 10,000 of our steps.
    quick, only = options.quick, options.only
    for layout in options.layout or STRATEGIES:
        if only in (None, "thread"):
            compare(layout, 3 if quick else 11, 100)
        if only in (None, "beside"):
            beside_training(layout, 200 if quick else 600)
        if only == "profile":
            profile(layout, 1000)
    if only in (None, "memory"):
        memory(50_000 if quick else 1_000_000)


if __name__ == "__main__":
    main()
