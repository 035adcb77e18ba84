"""Two gloo ranks, of which rank 0 hosts the store, run these scenarios in turn."""

import os
import resource
import sys
import threading
import time
from contextlib import nullcontext
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from stepwatch.integrations.loop import DistProfiler, TimeMonitor, track
from tests.support.ranks import store_on_loopback
from tests.support.waiting import wait_until

RANK, PORT = int(os.environ["RANK"]), int(os.environ["MASTER_PORT"])


def join_group():
    store = dist.TCPStore("127.0.0.1", PORT) if RANK else store_on_loopback(PORT)
    timeout = timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=2, timeout=timeout)


def fit(*profilers, each=lambda step: None, watched=True, steps=12, **options):
    monitor = TimeMonitor(**options)
    with track(monitor, *profilers) if watched else nullcontext() as run:
        for step in run.train(range(steps)) if watched else range(steps):
            dist.all_reduce(torch.ones(1))
            time.sleep(0.02)
            each(step)
    print("run", monitor.progress.run_id)


def on_rank_0_alone():
    began = time.monotonic()
    fit(DistProfiler(), watched=RANK == 0)
    print("seconds", round(time.monotonic() - began))


def after_a_test_on_rank_0_alone():
    if RANK == 0:
        with track(stage="test") as run:
            list(run.evaluate(range(3)))
    fit(DistProfiler(ranks=[1]))


def footprint():
    def ours():
        processes = [
            each
            for each in psutil.process_iter(["cmdline"])
            if f"{os.getpid()}]]" in str(each.info["cmdline"])
        ]
        processes += [child for each in processes for child in each.children()]
        connections = psutil.Process().net_connections()
        return (
            sum(thread.name.startswith("stepwatch") for thread in threading.enumerate()),
            sum(bool(each.raddr) and each.raddr.port == PORT for each in connections) - 1,
            len(processes),
        )

    seen = []
    fit(DistProfiler(skip_first=1000), each=lambda step: seen.append(ours()), steps=25)
    print("threads, connections, processes:", *map(max, zip(*seen, strict=True)))


def new_process_group():
    def each(step):
        if step == 4:
            dist.barrier()
            dist.destroy_process_group()
            time.sleep(0.5)
            join_group()
        if (step, RANK) == (10, 1):
            wait_until(lambda: os.path.exists("regrouped/stalls"))

    fit(each=each, stall_seconds=3, stall_factor=0, output_dir="regrouped")


def too_few_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    held = [os.dup(0) for _ in range(200 * (RANK == 0))]
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 40, limits[1]))
    fit()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    for descriptor in held:
        os.close(descriptor)


if __name__ == "__main__":
    del os.environ["TORCHELASTIC_USE_AGENT_STORE"]
    join_group()
    for scenario in (
        on_rank_0_alone,
        after_a_test_on_rank_0_alone,
        footprint,
        new_process_group,
        too_few_files,
    ):
        print(f"=== {scenario.__name__}", flush=True)
        dist.barrier()
        scenario()
        dist.barrier()
        store = dist.distributed_c10d._get_default_store()
        if hasattr(store, "list_keys"):
            print(
                "our keys:",
                [key for key in store.underlying_store.list_keys() if "stepwatch" in key],
            )
        del store
        sys.stdout.flush()
    dist.barrier()
    dist.destroy_process_group()
