"""What the profiler's tests and their jobs share."""

import gzip
import json
import time
from pathlib import Path

import torch

from stepwatch.callbacks.loop_events import RunSetup
from stepwatch.runtime.progress.plan import LoopPosition
from stepwatch.runtime.run.loop import Loop


def begin(profiler, first=0, why_no_traces=None, **place):
    loop = Loop(**{"owner": profiler, "framework": "test", **place})
    profiler.begin_run(loop, RunSetup(why_no_traces=why_no_traces))
    profiler.begin_training(LoopPosition(first))


def train(profiler, steps, first=0, each=None, **place):
    """A whole run of a hand-written loop. `each(step)` is called inside every step."""
    begin(profiler, first, **place)
    for step in range(first, first + steps):
        with torch.profiler.record_function(f"work {step}"):
            torch.ones(4, 4) @ torch.ones(4, 4)
        if each:
            each(step)
        profiler.end_batch()
    profiler.end_run()


def as_validation(profiler, work, *arguments):
    profiler.begin_validation()
    work(*arguments)
    profiler.end_validation()


class Zeros:
    """Tensors that take up the memory that a profiler has just freed, and must stay zeros."""

    def __init__(self):
        self._kept = []

    def make_events(self):
        for _ in range(600):
            torch.ones(1)

    def grow(self):
        self._kept += [torch.zeros(size) for size in (256, 1024, 4096) for _ in range(400)]

    def check(self):
        assert not any(each.any() for each in self._kept), "the job's tensors were overwritten"


def only_outside_training(seconds=0.0):
    """Leaves `aten::sinc` in a trace that records it."""
    torch.ones(2).sinc()
    time.sleep(seconds)


def assert_only_training_was_recorded(steps, folder="."):
    (trace,) = traces(folder)
    assert trace["stepwatch"]["steps"] == steps
    assert names(trace, "aten::sinc") == []
    for step in events(trace, "ProfilerStep"):
        assert any(0 < op["ts"] - step["ts"] < step["dur"] for op in events(trace, "aten::"))


def trace_paths(folder):
    return sorted(Path(folder).glob("**/traces/*/*.pt.trace.json.gz"))


def load(path):
    """With the strict parser, as Perfetto would."""
    return json.loads(gzip.decompress(Path(path).read_bytes()))


def traces(folder):
    return [load(path) for path in trace_paths(folder)]


def events(trace, prefix):
    found = [each for each in trace["traceEvents"] if each["name"].startswith(prefix)]
    return sorted(found, key=lambda each: each["ts"])


def names(trace, prefix):
    return [each["name"] for each in events(trace, prefix)]


def recorded_steps(folder, rank=0):
    stored = [trace["stepwatch"] for trace in traces(folder)]
    return [each["steps"] for each in stored if each["rank"] == rank]


def analysis(folder):
    (path,) = Path(folder).glob("**/analysis.json")
    return json.loads(path.read_text())
