"""The parts of a job's time as stepwatch gives them, beside the job's own clock.

The job has four attempts, each a process: one is terminated, one killed, one aborted in a stall,
and one finishes. It writes down what it really does, and its launcher knows the wall time.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

from stepwatch.integrations.loop import TimeMonitor, track

STEPS, EVERY = 400, 50
FATES = {"terminate": 130, "kill": 240, "hang": 320, "finish": None}
SECONDS = {"data": 0.01, "work": 0.09, "checkpoints": 0.5, "validation": 0.2}
START_UP, QUEUE, STALL = 2.0, 3.0, 4.0


def attempt(fate, scale):
    def note(part, step=None):
        with open("truth.jsonl", "a") as file:
            print(json.dumps([part, step, time.time()]), file=file)

    def spend(part, step=None):
        note(part, step)
        time.sleep(SECONDS[part] * scale)

    def batches(first):
        for step in range(first, STEPS):
            spend("data", step)
            yield step

    time.sleep(START_UP * scale)
    saved = Path("checkpoint")
    first = int(saved.read_text()) if saved.exists() else 0
    limits = {"stall_seconds": STALL * scale, "abort_seconds": 0, "on_stall": "abort"}
    with track(TimeMonitor(output_dir="run", **limits), steps=STEPS, start_step=first) as run:
        for step in run.train(batches(first)):
            if step == FATES[fate]:
                note("stalls" if fate == "hang" else "restarts")
                if fate != "hang":
                    os.kill(os.getpid(), signal.SIGKILL if fate == "kill" else signal.SIGTERM)
                time.sleep(600)
            spend("work", step)
            if (step + 1) % EVERY == 0:
                for _ in run.evaluate(range(3)):
                    spend("validation")
                with run.checkpoint():
                    spend("checkpoints")
                    saved.write_text(str(step + 1))
        note("end")


def true_parts(notes):
    """The time from each note to the next. Only a step's last time is kept."""
    parts, seen = Counter(), set()
    for (part, step, began), (*_, ended) in reversed(list(pairwise(notes))):
        is_redone = step is not None and (part, step) in seen
        parts["redone steps" if is_redone else part] += ended - began
        seen.add((part, step))
    return parts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--attempt", choices=FATES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    scale = 0.25 if arguments.quick else 1.0
    if arguments.attempt:
        return attempt(arguments.attempt, scale)
    with tempfile.TemporaryDirectory() as folder:
        notes = [["start-up", None, time.time()]]
        for fate in FATES:
            command = [sys.executable, __file__, "--attempt", fate, *sys.argv[1:]]
            subprocess.run(command, cwd=folder, capture_output=True, timeout=300, check=False)
            if fate != "finish":
                notes.append(["restarts", None, time.time()])
                time.sleep(QUEUE * scale)
        notes += map(json.loads, Path(folder, "truth.jsonl").read_text().splitlines())
        told = json.loads(Path(folder, "run/job.json").read_text())
    truth, goodput = true_parts(sorted(notes, key=lambda note: note[2])), told["goodput"]
    print("endings:", ", ".join(each["ending"] for each in told["attempts"]))
    print(f"{'part':14}{'true':>8}{'told':>8}")
    for part in truth | Counter(goodput["seconds"]):
        print(f"{part:14}{truth[part]:8.2f}{goodput['seconds'].get(part, 0):8.2f}")
    print(f"{'all':14}{truth.total():8.2f}{goodput['wall_seconds']:8.2f}")
    print(f"{'goodput':14}{truth['work'] / truth.total():8.1%}{goodput['share']:8.1%}")
    return None


if __name__ == "__main__":
    main()
