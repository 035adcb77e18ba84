"""Two gloo ranks run these scenarios in turn. The last one ends the job."""

import sys
import time
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

import stepwatch
from stepwatch.integrations.loop import TimeMonitor, track
from stepwatch.runtime.pytorch import flight_recorder

LIMITS = {"stall_seconds": 1.5, "stall_factor": 0, "grace_seconds": 60, "abort_seconds": 1}


def train(each, **options):
    monitor = TimeMonitor(**LIMITS | options)
    with track(monitor) as run:
        for step in run.train(range(8)):
            dist.all_reduce(torch.ones(1))
            time.sleep(0.05)
            each(run, step)
    print("alerts:", [alert.kind for alert in monitor.progress.alerts])


def slow_checkpoint(rank):
    def each(run, step):
        with run.checkpoint():
            time.sleep(4 if (rank, step) == (1, 5) else 0)

    train(each, on_stall="abort")


def section_with_a_limit(rank):
    def each(run, step):
        if (rank, step) == (0, 5):
            with stepwatch.section("upload", seconds=30):
                time.sleep(4)

    train(each, on_stall="abort", grace_seconds=2.5)


def short_timeout(rank):
    group = dist.new_group(timeout=timedelta(seconds=4))

    def each(run, step):
        with run.checkpoint(), suppress(RuntimeError):
            if (rank, step) == (1, 5):
                time.sleep(5)
            elif step == 5:
                try:
                    dist.barrier(group)
                finally:
                    print("the collective timed out", flush=True)

    train(each)


def deadlock_in_a_checkpoint(rank):
    def each(run, step):
        if step == 5:
            with run.checkpoint():
                (dist.barrier if rank else lambda: dist.broadcast(torch.ones(2), 1))()

    train(each, on_stall="abort")


def counted_dumps(dumps=flight_recorder.dumps):
    print("a full dump", flush=True)
    return dumps()


if __name__ == "__main__":
    flight_recorder.dumps = counted_dumps
    dist.init_process_group("gloo")
    for scenario in (
        slow_checkpoint,
        section_with_a_limit,
        short_timeout,
        deadlock_in_a_checkpoint,
    ):
        print(f"=== {scenario.__name__}", flush=True)
        scenario(dist.get_rank())
        sys.stdout.flush()
        dist.barrier()
