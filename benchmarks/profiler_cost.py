"""What a profiler costs: a step outside a window, the pause at a window's end, and memory.

Outside a window, Lightning's hook is called directly, beside an empty callback's, in CPU time.
The pause is the wall time of the step boundary that ends a window, measured around our hook.
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
import timeit
from pathlib import Path

import lightning.pytorch as pl
import psutil
import torch

from stepwatch import DistProfiler, ScheduledProfiler
from tests.callbacks.profiling import begin

ACTIVE = 3


def outside_a_window(root, calls):
    profiler = DistProfiler(skip_first=10**12, output_dir=root)
    begin(profiler)
    best = {}
    for _ in range(5):
        for name, callback in (("empty callback", pl.Callback()), ("DistProfiler", profiler)):
            statement = "callback.on_train_batch_end(None, None, None, None, 0)"
            timer = timeit.Timer(statement, timer=time.process_time, globals={"callback": callback})
            best[name] = min(best.get(name, 1.0), timer.timeit(calls) / calls)
    profiler.end_run()
    print("A step outside a window (target: under 2 µs)")
    for name, seconds in best.items():
        print(f"  {name:16}{seconds * 1e6:6.2f} µs")


def transformer_step(layers):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, layers)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(8, 32, 64)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def timed(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def one_window(step, level, root):
    """Seconds of a step outside the window and inside it, of the pause, and the trace's bytes."""
    written = []
    options = {"skip_first": 3, "warmup": 1, "active": ACTIVE, "on_trace_ready": written.append}
    profiler = ScheduledProfiler(level=level, output_dir=root, **options)
    begin(profiler)
    times = [(timed(step), timed(profiler.end_batch)) for _ in range(4 + ACTIVE)]
    profiler.end_run()
    steps, boundaries = zip(*times, strict=True)
    outside, inside = statistics.median(steps[:3]), statistics.median(steps[4:])
    return outside, inside, boundaries[-1], Path(written[0]).stat().st_size


def pauses(root, depths, repeats):
    print(f"\nA window of {ACTIVE} steps of a transformer, medians of {repeats}")
    print(f"  {'layers':>6}  level  {'step':>9}  {'recorded':>9}  {'pause':>9}  {'trace':>9}")
    for layers in depths:
        step = transformer_step(layers)
        for level in ("comm", "ops", "full"):
            rows = [one_window(step, level, root) for _ in range(repeats)]
            *seconds, size = map(statistics.median, zip(*rows, strict=True))
            cells = "".join(f"  {each * 1e3:6.1f} ms" for each in seconds)
            print(f"  {layers:6}  {level:5}{cells}  {size / 1e3:6.0f} kB")


def many_windows(root, windows):
    step, written = transformer_step(1), []
    options = {"skip_first": 0, "warmup": 1, "active": 1, "repeat": 0, "keep_last": 2}
    profiler = ScheduledProfiler(on_trace_ready=written.append, output_dir=root, **options)
    begin(profiler)
    resident = []
    for _ in range(2 * windows):
        step()
        profiler.end_batch()
        resident.append(psutil.Process().memory_info().rss / 1e6)
    profiler.end_run()
    kept = len(os.listdir(Path(root, "traces")))
    print(f"\n{len(written)} windows with keep_last=2: {kept} kept")
    print(f"  memory half way {resident[windows]:.1f} MB, at the end {resident[-1]:.1f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run")
    quick = parser.parse_args().quick
    logging.getLogger("stepwatch").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        outside_a_window(f"{root}/outside", 100_000 if quick else 1_000_000)
        many_windows(f"{root}/many", 20 if quick else 600)
        pauses(f"{root}/pauses", (2,) if quick else (2, 24), 1 if quick else 3)


if __name__ == "__main__":
    main()
