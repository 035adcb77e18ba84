"""Three gloo ranks run these scenarios in turn, each into a run folder of its name."""

import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

from stepwatch._cli import main as command
from stepwatch.callbacks.profiler.dist_profiler import DistProfiler
from stepwatch.callbacks.profiler.scheduled_profiler import ScheduledProfiler
from tests.callbacks.profiling import Zeros, as_validation, begin, only_outside_training, train
from tests.support.waiting import wait_until

WINDOWS = int(os.environ.get("PROFILE_WINDOWS", "4"))
EARLY = {"skip_first": 1, "warmup": 1, "active": 2}


def subgroups(rank):
    """Equal collectives at once in two groups; the last of a step is awaited as DDP does it."""
    pairs = {pair: dist.new_group(list(pair)) for pair in ((0, 1), (1, 2))}
    groups = [group for pair, group in pairs.items() if rank in pair]

    def each(step):
        works = [dist.all_reduce(torch.ones(8), group=group, async_op=True) for group in groups]
        for work in works:
            work.wait()
        dist.broadcast(torch.ones(3), 0)
        dist.all_reduce(torch.ones(8), async_op=True).get_future().wait()

    options = {"skip_first": 0, "warmup": 0, "active": 2, "repeat": WINDOWS}
    train(DistProfiler(output_dir="subgroups", **options), 2 * WINDOWS, each=each)


def open_calls(rank):
    """A send, a receive and a collective are open at every step boundary."""
    works = []

    def each(step):
        while works:
            works.pop().wait()
        for _ in range(600):  # Enough events that torch frees, and we reuse, their memory.
            torch.ones(1)
        [bytearray(size) for size in (1000, 50_000, 200_000) for _ in range(20)]
        works.append(dist.isend(torch.ones(4), (rank + 1) % 3))
        works.append(dist.irecv(torch.ones(4), (rank - 1) % 3))
        works.append(dist.all_reduce(torch.ones(5), async_op=True))

    def last_is_whole(step):
        each(step)
        while step == 14 and works:
            works.pop().wait()

    train(DistProfiler(output_dir="open_calls", repeat=4, **EARLY), 15, each=last_is_whole)


def _stays_open(name, begin, until, each=None, kind=ScheduledProfiler, **options):
    """The calls of `begin()` start in the window's last step, and are awaited at step `until`."""
    works, zeros = [], Zeros()

    def step_work(step):
        if step == 3:
            zeros.make_events()
            works.extend(begin())
            zeros.make_events()
        if step in (6, 7):
            zeros.grow()
        if each:
            each(step)
        while step == until and works:
            works.pop().wait()

    train(kind(output_dir=name, **EARLY, **options), 12, each=step_work)
    zeros.grow()
    for work in works:
        work.wait()
    zeros.check()


def _ring(rank):
    send = dist.P2POp(dist.isend, torch.ones(4), (rank + 1) % 3)
    return dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, torch.ones(4), (rank - 1) % 3)])


def open_for_steps(rank):
    _stays_open("open_for_steps", lambda: _ring(rank), until=10, kind=DistProfiler)


def open_past_the_end(rank):
    _stays_open("open_past_the_end", lambda: _ring(rank), until=None)


def open_into_later_windows(rank):
    _stays_open("open_into_later_windows", lambda: _ring(rank), until=8, repeat=3)


def open_in_their_profile(rank):
    def each(step):
        if step == 5:
            with torch.profiler.profile():
                torch.zeros(2)

    _stays_open("open_in_their_profile", lambda: _ring(rank), until=10, each=each)


def collective_joined_late(rank):
    """Rank 0 joins it only after the others have needed their profiler for the next window."""

    def begin():
        return [dist.all_reduce(torch.ones(4), async_op=True)] if rank else []

    def each(step):
        if step == 9:
            dist.barrier(aside)
            if rank == 0:
                dist.all_reduce(torch.ones(4))

    aside = dist.new_group()
    _stays_open("collective_joined_late", begin, until=10, each=each, repeat=2)


def never_awaited(rank):
    """Each window leaves calls open, so only a few may keep their memory."""
    works = []
    profiler = ScheduledProfiler(output_dir="never_awaited", repeat=0, **EARLY)
    train(profiler, 20, each=lambda step: works.extend(_ring(rank)))
    for work in works:
        work.wait()


def handles_are_kept(rank):
    works = []

    def each(step):
        works.append(dist.all_reduce(torch.ones(4), async_op=True))
        works[-1].wait()

    train(ScheduledProfiler(output_dir="handles_are_kept", **EARLY), 6, each=each)


def checkpoint_on_rank_0(rank):
    profiler = DistProfiler(output_dir="checkpoint_on_rank_0", **EARLY)

    def each(step):
        dist.all_reduce(torch.ones(4))
        if step == 2 and rank == 0:
            as_validation(profiler, only_outside_training, 1.0)

    train(profiler, 4, each=each)


def triggered(rank):
    """Two triggers at once, and a slowdown twice. The job runs until they are recorded."""
    written, asking = [], []
    profiler = ScheduledProfiler(
        scheduled=False,
        warmup=1,
        active=2,
        on_slowdown=True,
        on_trace_ready=written.append,
        output_dir="triggered",
    )
    begin(profiler)
    if rank == 0:
        words = ["trigger", "triggered", "--timeout", "200"]
        asking = [threading.Thread(target=command, args=(words,)) for _ in range(2)]
        for thread in asking:
            thread.start()
        for _ in range(2):
            profiler._profiling._run.signals.slowdown("straggler")
    step, fewest = 0, torch.zeros(1)
    while fewest < 3:
        time.sleep(0.02)
        fewest = torch.tensor([len(written)])
        dist.all_reduce(fewest, dist.ReduceOp.MIN)
        step += 1
        profiler.end_batch()
    profiler.end_run()
    for thread in asking:
        thread.join()


def no_shared_disk(rank):
    folder = "memory://no_shared_disk" if rank else "no_shared_disk"
    profiler = DistProfiler(output_dir=folder, export_type=["db", "text"], **EARLY)
    train(profiler, 4, each=lambda step: dist.barrier())


def dropped_traces(rank):
    ready = Path(f"ready-{rank}")
    profiler = DistProfiler(
        output_dir="dropped_traces",
        keep_traces=False,
        on_trace_ready=lambda path: ready.write_text(str(os.path.exists(path))),
        **EARLY,
    )
    train(profiler, 4, each=lambda step: dist.barrier())


def rank_without_trace(rank):
    profiler = DistProfiler(output_dir="rank_without_trace", **EARLY)
    if rank != 1:
        train(profiler, 4, each=lambda step: dist.barrier())
        return
    with torch.profiler.profile():
        train(profiler, 4, each=lambda step: dist.barrier())


def silent_rank(rank):
    """Rank 2 is stuck before it delivers. Rank 0's short wait begins once rank 1 is done."""

    def hold_back(path):
        awaited = {0: "silent_rank.done-1", 2: "silent_rank.done-0"}.get(rank)
        wait_until(lambda: awaited is None or os.path.exists(awaited), seconds=200)

    options = {"gather_seconds": 0.5, "on_trace_ready": hold_back, **EARLY}
    train(DistProfiler(output_dir="silent_rank", **options), 4, each=lambda step: dist.barrier())
    Path(f"silent_rank.done-{rank}").touch()


SCENARIOS = [
    subgroups,
    open_calls,
    open_for_steps,
    open_past_the_end,
    open_into_later_windows,
    open_in_their_profile,
    collective_joined_late,
    never_awaited,
    handles_are_kept,
    checkpoint_on_rank_0,
    triggered,
    no_shared_disk,
    dropped_traces,
    rank_without_trace,
    silent_rank,
]

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for scenario in SCENARIOS:
        if scenario.__name__ in sys.argv or len(sys.argv) == 1:
            print(f"=== {scenario.__name__}", flush=True)
            scenario(dist.get_rank())
            sys.stdout.flush()
            dist.barrier()
    dist.destroy_process_group()
