"""`start_up_job.py CASE LATE_RANK`: that rank is late before the first run, or leaves it early."""

import os
import sys
import threading
import time

import torch
import torch.distributed as dist

from stepwatch.integrations.loop import TimeMonitor, track
from tests.support.ranks import store_on_loopback

CASE, IS_LATE = sys.argv[1], sys.argv[2] == os.environ["RANK"]
RANK_0_HOSTS = "RANK_0_HOSTS" in os.environ
HOSTS_STORE = RANK_0_HOSTS and os.environ["RANK"] == "0"


def sink(progress):
    print("SINK", progress.stage, progress.state, [alert.kind for alert in progress.alerts])
    sys.stdout.flush()


def load_weights():
    while IS_LATE and not os.path.exists("go on"):
        time.sleep(0.1)


if RANK_0_HOSTS and not HOSTS_STORE:
    del os.environ["TORCHELASTIC_USE_AGENT_STORE"]
monitor = TimeMonitor(stall_seconds=1, grace_seconds=3, sinks=[sink], output_dir="run")
if CASE == "before the group":
    load_weights()
# Where the test hosts no store, the other ranks wait for rank 0 to open one, as under srun.
server = store_on_loopback(int(os.environ["MASTER_PORT"])) if HOSTS_STORE else None
dist.init_process_group("gloo")
if CASE == "main process first":
    load_weights()
    dist.barrier()
with track(monitor, steps=10) as run:
    for step in run.train(range(10)):
        dist.all_reduce(torch.ones(1))
        if step == 4 and (CASE == "all stop early" or (CASE == "stops early" and IS_LATE)):
            break
if CASE == "all stop early":
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    with model.join(), track(monitor, model=model) as run:
        for rows in run.train(iter(torch.ones(3 if IS_LATE else 6, 1))):
            model(rows).sum().backward()
time.sleep(1)
print("threads:", [each.name for each in threading.enumerate() if "stepwatch" in each.name])
