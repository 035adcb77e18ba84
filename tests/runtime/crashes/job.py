"""`job.py HOW RANK...`: DDP, in whose 21st step those ranks die. Rank 0 hosts the store."""

import ctypes
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

from stepwatch.integrations.loop import TimeMonitor, track
from tests.faults.job import join_group


class Rows:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 20 and HOW == "worker" and RANK in VICTIMS:
            return {}["label"]
        return torch.ones(4)


def die():
    if HOW == "raise":
        raise ValueError("bad sample in https://me:secret@data/shard-0042.tar\nand more")
    if HOW == "segv":
        ctypes.string_at(0)
    if HOW == "exit":
        os._exit(3)
    if HOW == "vanish":  # As a host that loses its power, it leaves no helper behind.
        monitor._run._troubles.take_leave()
    if HOW in ("kill", "vanish"):
        os.kill(os.getpid(), signal.SIGKILL)


def sink(progress):
    crashes = [alert.message for alert in progress.alerts if alert.kind == "crash"]
    if crashes:
        print("SINK", progress.state, *crashes, flush=True)


HOW, VICTIMS = sys.argv[1], [int(rank) for rank in sys.argv[2:]]
if os.environ.get("OWN_DISKS"):
    os.mkdir(f"host{os.environ['RANK']}")
    os.chdir(f"host{os.environ['RANK']}")
RANK = join_group()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
monitor = TimeMonitor(sinks=[sink], output_dir="run")
loader = torch.utils.data.DataLoader(Rows(), num_workers=HOW == "worker" and RANK in VICTIMS)
with track(monitor, model=model, epochs=1) as run:
    for step, rows in enumerate(run.train(loader), 1):
        time.sleep(0.05 if HOW in ("kill", "vanish") else 0)
        if step == 21 and RANK in VICTIMS:
            die()
        if step == 21 and os.environ.get("AS_NCCL"):  # Its collectives raise nothing.
            print("waiting", flush=True)
            time.sleep(200)
        model(rows).sum().backward()
dist.destroy_process_group()
