"""Four ranks in two pairs. For each fault, the job hangs, leaves its dumps and is freed again."""

import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, c10d = dist.get_rank(), torch._C._distributed_c10d
pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
side = dist.new_group()
store = dist.FileStore("meeting", 4)


def dump_and_free(fault, freed):
    while not store.check([f"{fault}/{each}" for each in range(4)]):
        time.sleep(0.05)
    time.sleep(1)  # Each rank is by now in its call, or about to be.
    for form, dump in (("pickle", c10d._dump_fr_trace), ("json", c10d._dump_fr_trace_json)):
        Path(fault, form).mkdir(parents=True, exist_ok=True)
        Path(fault, form, f"trace_rank_{rank}").write_bytes(dump())
    store.set(f"{fault}/dumped/{rank}", "")
    while not store.check([f"{fault}/dumped/{each}" for each in range(4)]):
        time.sleep(0.05)
    if fault == "mismatch" and rank != 2:
        dist.barrier(side)
    freed.set()


for fault in ("hang", "mismatch"):
    freed = threading.Event()
    threading.Thread(target=dump_and_free, args=(fault, freed)).start()
    for step in range(6):
        if step == 5:
            store.set(f"{fault}/{rank}", "")
        if step == 5 and rank == 2:
            freed.wait() if fault == "hang" else dist.barrier(side)
        dist.all_reduce(torch.ones(4), group=pair)
        dist.all_reduce(torch.ones(8))
    freed.wait()
dist.destroy_process_group()
