"""`layouts_job.py DEVICE LAYOUT...`: each layout with rank 1 three times as slow, on two ranks.

Each is trained without us and then with us. Each rank prints what was planted and measured.
"""

import faulthandler
import hashlib
import json
import sys

import msgspec
import numpy as np
import torch
import torch.distributed as dist

from stepwatch.runtime.pytorch.model_hooks import watch_model
from stepwatch.runtime.steps.recorder import Recorder
from tests.support import layouts
from tests.support.layouts import Planted

STEPS, WARM_UP = 5, 2
DEVICE = torch.device("cuda:0" if "cuda" in sys.argv else "cpu")
SECONDS_A_STEP = 0.04 if DEVICE.type == "cuda" else 0.02  # Ranks that share a GPU take turns.


def train(layout, is_watched):
    torch.manual_seed(0)
    model, step, *told = layout(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    recorder, truth = Recorder(), []
    if is_watched:
        unhook = watch_model(recorder, told[0] if told else model, mark_phases=True)
    issued = dist.group.WORLD._get_sequence_number_for_group()
    for number in range(STEPS):
        is_planting = is_watched and number >= WARM_UP - 1
        Planted.seconds_a_step = is_planting * SECONDS_A_STEP * (1, 3)[dist.get_rank()]
        recorder.enter("data")
        rows = torch.randn(4, 8, device=DEVICE)
        recorder.enter("other")
        step(rows)
        optimizer.step()
        optimizer.zero_grad()
        recorder.end_step()
        truth.append(Planted.take())
    issued = dist.group.WORLD._get_sequence_number_for_group() - issued
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    recorder.enter("ending")
    steps = recorder.drain(final=True)[0][WARM_UP:]
    if is_watched:
        unhook()
    weights = (getattr(each, "_local_tensor", each).detach().cpu() for each in model.parameters())
    return {
        "weights": hashlib.sha1(b"".join(each.numpy().tobytes() for each in weights)).hexdigest(),
        "collectives": issued,
        "sees_waiting": recorder.sees_waiting,
        "communication": msgspec.to_builtins(recorder.communication),
        "estimates": sum(step.is_estimate for step in steps),
        "planted": np.median([sum(read() for read in each) for each in truth[WARM_UP:]]),
        "step": np.median([step.seconds for step in steps]),
        "waited": np.median([sum(step.waited) for step in steps]),
        "own": np.median([np.subtract(step.phases, step.waited) for step in steps], 0).tolist(),
    }


def subclasses_keep_torchs_methods_and_all_get_them_back():
    class Done(dist.Work):
        def wait(self):
            return super().wait.__func__

    class Group(dist.ProcessGroup):
        pass

    def methods():
        return vars(dist.Work)["wait"], vars(dist.ProcessGroup)["monitored_barrier"]

    wait, barrier = methods()
    unhooks = [watch_model(Recorder(), None) for _ in range(2)]
    assert Done().wait() is wait.__func__
    assert Group(0, 1).monitored_barrier.__func__ is barrier.__func__
    for unhook in unhooks:
        assert wait not in methods() and barrier not in methods()
        unhook()
    assert methods() == (wait, barrier)


if __name__ == "__main__":
    layouts.join_the_job(DEVICE)
    for name in sys.argv[2:]:
        faulthandler.dump_traceback_later(60, exit=True)  # A hang says where it is.
        layout = getattr(layouts, name)
        result = {"alone": train(layout, False), **train(layout, True)}
        print("RESULT", name, json.dumps(result), flush=True)
    subclasses_keep_torchs_methods_and_all_get_them_back()
    dist.barrier()
    dist.destroy_process_group()
