"""The faults of the fault matrix, and how each is planted in a rank."""

import ctypes
import os
import shlex
import time
from dataclasses import dataclass
from functools import partial

import torch

WORLD_SIZE = 3
STALL_SECONDS = 2.0
GRACE_SECONDS = 20.0
PAUSE_SECONDS = 3 * STALL_SECONDS
PACE_STEP_SECONDS = 0.1
SETTLED_BATCH = 80  # A rank that falls silent at once has not yet told the others of itself.


@dataclass(frozen=True)
class Fault:
    """`cause` is the verdict's, or the kind of a pace event, or None where all must stay quiet."""

    name: str
    place: str
    how: str
    cause: str | None
    says: tuple[str, ...] = ()
    ranks: tuple[int, ...] = (1,)
    batch: int = 8
    framework: str = "lightning"
    aborts: bool = False

    @property
    def is_of_pace(self):
        return self.how in ("slow", "starved")

    @property
    def culprits(self):
        return () if self.ranks == EVERY_RANK else self.ranks


def _hang(name, place, phase, function, **options):
    says = (f"in {phase} at step {options.get('batch', 8) + 1}: ", f" in {function} ")
    return Fault(name, place, "hang", "hang", says, **options)


def _silence(name, how, *says, **options):
    return Fault(name, "forward", how, "frozen", says, batch=SETTLED_BATCH, **options)


def _leave(name, *says, **options):
    return Fault(name, "data", "run out", "left", says, batch=SETTLED_BATCH, aborts=True, **options)


EVERY_RANK = tuple(range(WORLD_SIZE))
FAULTS = (
    _hang("data", "data", "data", "__getitem__"),
    _hang("forward", "forward", "forward", "forward", ranks=(2,)),
    _hang("backward", "backward", "backward", "backward", ranks=(0,)),
    _hang("hook", "hook", "other", "on_train_batch_end"),
    _hang("two ranks in data", "data", "data", "__getitem__", ranks=(0, 2)),
    _hang("first step", "forward", "forward", "forward", batch=0),
    Fault("loader worker", "worker", "hang", "hang", ("__getitem__, in loader worker 0", "alive")),
    Fault("stopped worker", "worker", "freeze", "hang", ("loader worker 0", "stopped")),
    Fault("validation", "validation", "hang", "hang", ("in validation", "validation_step")),
    _silence("GIL", "gil", "holds the GIL", " in forward (host"),
    _silence("frozen rank", "freeze", "is stopped"),
    _silence("frozen store host", "freeze", "hosts the store", ranks=(0,)),
    Fault("all wait in recv", "hook", "recv", "mismatch", ("all 3",), EVERY_RANK, aborts=True),
    _leave("loader ends early", "left the loop"),
    Fault("extra collective", "forward", "broadcast", "mismatch", ("broadcast",), aborts=True),
    _silence("frozen, abort", "freeze", "is stopped", aborts=True),
    _silence("frozen host, abort", "freeze", "store", ranks=(0,), aborts=True),
    Fault("slow first step", "forward", "pause", None, batch=0),
    Fault("long checkpoint", "checkpoint", "pause", None, ranks=(0,)),
    Fault("slow first validation", "validation", "pause", None, batch=0),
    Fault("slow profiler export", "hook", "export", None),
    Fault("job stopped, continued", "forward", "stop all", None),
    Fault("straggler in data", "data", "slow", "straggler", ("rank 1, data",)),
    Fault("straggler in forward", "forward", "slow", "straggler", ("rank 1, forward",)),
    Fault("straggler in backward", "backward", "slow", "straggler", ("rank 1, backward",)),
    Fault("slowdown", "backward", "slow", "slowdown", ("backward",), EVERY_RANK, batch=60),
    Fault("data-bound", "data", "starved", "data_bound", ("data",), EVERY_RANK, batch=0),
    _hang("loop: data", "data", "data", "__getitem__", framework="loop"),
    _hang("loop: backward", "backward", "backward", "backward", framework="loop"),
    _leave("loop: ends early", "left", framework="loop"),
    _hang("transformers: forward", "forward", "forward", "forward", framework="transformers"),
    _hang("keras: data", "data", "data", "__getitem__", framework="keras"),
)
BY_NAME = {fault.name: fault for fault in FAULTS}


class Trap:
    """One fault in one rank. A hang lasts until its verdict is written, so the job can go on."""

    def __init__(self, fault, rank, folder, pids):
        self.fault, self.folder, self._pids = fault, folder, pids
        self.is_here = rank in fault.ranks
        self.batch = 0

    def at(self, place, batch=None):
        """What to call now. It adds no Python frame, so the caller's line is the one that hangs."""
        fault, batch = self.fault, self.batch if batch is None else batch
        seconds = PACE_STEP_SECONDS if fault.is_of_pace else 0.01
        work = seconds / 2 if place in ("forward", "backward") else 0.0
        is_due = batch >= fault.batch if fault.is_of_pace else batch == fault.batch
        if not (self.is_here and is_due and place == fault.place):
            return partial(time.sleep, work)
        if batch == fault.batch:
            self.mark_sprung()
            self.is_here = fault.is_of_pace  # Each validation has a batch of that number.
        if fault.is_of_pace:
            share = {"straggler": 0.2, "slowdown": 1.0, "data_bound": 2.0}[fault.cause]
            return partial(time.sleep, work + share * seconds)
        return self._spring()

    def mark_sprung(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "sprung").touch()

    def _spring(self):
        folder = shlex.quote(str(self.folder))
        written = f"find {folder} -path '*/stalls/*.json' -newer {folder}/sprung | grep -q ."
        wait = "sleep 300" if self.fault.aborts else f"until {written}; do sleep 0.2; done"
        everyone = " ".join(map(str, self._pids))
        match self.fault.how:
            case "hang":
                return partial(os.system, wait)
            case "gil":
                return partial(ctypes.PyDLL(None).system, wait.encode())
            case "freeze":
                # It is slow to move on afterwards, which must not earn it a second verdict.
                return partial(os.system, f"kill -STOP $PPID; {wait}; kill -CONT $PPID; sleep 0.8")
            case "pause":
                return partial(time.sleep, PAUSE_SECONDS)
            case "stop all":
                stop = f"kill -STOP {everyone}; sleep {PAUSE_SECONDS}; kill -CONT {everyone}"
                return partial(os.system, stop)
            case "export":
                return self._export
            case "recv":
                return partial(torch.distributed.recv, torch.ones(3))
            case "broadcast":
                return partial(torch.distributed.broadcast, torch.ones(3), 0)
        raise ValueError(self.fault.how)

    def _export(self):
        from stepwatch.runtime.run.sections import open_section
        from stepwatch.runtime.steps.timeline import Section

        with open_section(Section("profiler")):
            ctypes.PyDLL(None).sleep(int(PAUSE_SECONDS))
