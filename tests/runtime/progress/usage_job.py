"""`usage_job.py LAYOUT...`: two ranks count their samples, and then rank 1 seems to leak."""

import itertools
import sys
import time

import torch
import torch.distributed as dist

from stepwatch.common.memory import RankMemory
from stepwatch.integrations.loop import TimeMonitor, track
from stepwatch.runtime.progress import memory_growth, usage_watch
from tests.support import layouts

CPU = torch.device("cpu")


def train_until(is_done, layout):
    """Rank 0 decides. Rank 1's batch is twice as large, unless the two share it."""
    model, step = getattr(layouts, layout)(CPU)
    batch = torch.ones(4 if layout == "tensor" else 4 + 4 * dist.get_rank(), 8)
    monitor = TimeMonitor(work=torch.numel, step_history=10_000)
    with track(monitor, model=model) as run:
        for rows in run.train(itertools.repeat(batch)):
            step(rows)
            time.sleep(0.01)
            done = torch.tensor(float(dist.get_rank() == 0 and is_done(monitor)))
            dist.all_reduce(done)
            if done:
                return monitor.progress


def has_heard_the_other(monitor):
    with monitor._run._closing:  # The run's thread holds it while it compares the posts.
        return sum(post.samples > 0 for post in monitor._run.job._usage._posts.values()) == 2


def main():
    layouts.join_the_job(CPU)
    usage_watch._SAMPLE_SECONDS, memory_growth._SPAN_SECONDS = 0.0, (0.05,)
    for layout in sys.argv[1:]:
        progress = train_until(has_heard_the_other, layout)
        rates = progress.samples_per_second or 0, progress.tokens_per_second or 0
        print("A_STEP", layout, [rate * sum(progress.phase_seconds.values()) for rate in rates])
    if dist.get_rank() == 1:
        began = time.monotonic()
        RankMemory.read = lambda _: int(1e12 * (time.monotonic() - began))
    train_until(lambda monitor: "memory" in [each.kind for each in monitor.progress.alerts], "ddp")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
