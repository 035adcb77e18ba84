"""The productive share that `track` reports in each layout, against the truth.

Each job runs once healthy, and once with rank 1 three times as slow. The truth is rank 0's planted
work, and on a CPU also the time for which its training thread computed, over the run's time.
"""

import argparse
import importlib.util
import json
import logging
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from stepwatch.integrations.loop import TimeMonitor, track
from tests.support import layouts
from tests.support.layouts import Planted
from tests.support.ranks import run_ranks

SECONDS_A_STEP, STEPS, WARM_UP = 0.12, 6, 2
ON_TWO_RANKS = "ddp ddp_gather compiled_ddp fsdp tensor compiled_tensor pipeline own_calls".split()  # noqa: SIM905


def zero(stage, device):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to build.
    model = layouts.blocks(device)
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "overlap_comm": device.type == "cuda",
            "reduce_bucket_size": 200,
            "stage3_param_persistence_threshold": 0,
        },
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step(rows):
        engine.backward(engine(rows).square().mean())
        engine.step()

    return engine, step


DEEPSPEED = {f"deepspeed_zero{stage}": partial(zero, stage) for stage in (1, 2, 3)}


def measure(model, step, device, slowdown):
    def train(batches):
        for _ in batches:
            step(torch.randn(4, 8, device=device))
        if device.type == "cuda":
            torch.cuda.synchronize()

    Planted.seconds_a_step = 0
    train(range(WARM_UP))
    Planted.take()
    Planted.seconds_a_step = SECONDS_A_STEP * (slowdown if dist.get_rank() == 1 else 1)
    with tempfile.TemporaryDirectory() as folder:
        dist.barrier()
        with track(TimeMonitor(output_dir=folder), model=model, steps=STEPS) as run:
            began = time.thread_time()
            train(run.train(range(STEPS)))
            computed = time.thread_time() - began if device.type == "cpu" else 0
        if dist.get_rank():
            return None
        events = map(json.loads, next(Path(folder).rglob("rank-0.jsonl")).read_text().splitlines())
    [end] = [event for event in events if event["kind"] == "end"]
    true = (computed + sum(read() for read in Planted.take())) / end["wall_seconds"]
    share = end["productive_share"]
    return f"{true:14.0%}{'left out' if share is None else format(share, '.0%'):>10}"


def rank_main(device, names):
    logging.getLogger("stepwatch").setLevel(logging.WARNING)
    layouts.join_the_job(device)
    for name in names:
        model, step = (DEEPSPEED.get(name) or getattr(layouts, name))(device)
        columns = [measure(model, step, device, slowdown) for slowdown in (1, 3)]
        if dist.get_rank() == 0:
            print(f"ROW {name:18}", *columns, sep="", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", help="by default all; DeepSpeed's if it is installed")
    parser.add_argument("--device", choices=["cpu", "cuda:0"], default="cpu")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    on_cpu = options.device == "cpu"
    if options.as_rank:
        return rank_main(torch.device(options.device), options.layouts)
    optional = [*DEEPSPEED] if importlib.util.find_spec("deepspeed") else []
    names = options.layouts or [*ON_TWO_RANKS, *optional, "fsdp_and_tensor" if on_cpu else "fsdp1"]
    print(f"{'':18}{'healthy: true':>14}{'reported':>10}{'slow: true':>14}{'reported':>10}")
    for ranks in (2, 4):
        if some := [name for name in names if (name == "fsdp_and_tensor") == (ranks == 4)]:
            job = ["-m", "benchmarks.shares", "--as-rank", "--device", options.device, *some]
            first, *_ = run_ranks(job, ranks, timeout=600, forked=on_cpu)
            print(*(line.removeprefix("ROW ") for line in first.having("ROW ")), sep="\n")
    return None


if __name__ == "__main__":
    main()
