"""`stepwatch diagnose` beside torchfrtrace, on the dumps of a simulated job that hangs on one rank.

The job is sharded over hosts, and tensor parallel within each. torchfrtrace needs `tabulate`.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.nccl.cluster import Settings
from tests.nccl.jobs import Job, Layout
from tests.nccl.monitored import write_dumps

PER_HOST, CULPRIT = 8, 11
CALLS_A_STEP = 11


def measure(*arguments):
    def used():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    return used() - before, done.stdout + done.stderr


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--entries", type=int, default=200, help="of each dump, about")
    arguments = parser.parse_args()
    layout = Layout(arguments.ranks // PER_HOST, PER_HOST, shards=True)
    steps = arguments.entries // CALLS_A_STEP
    job = Job(layout, "host", (CULPRIT,), Settings(), faulty_step=steps)
    with tempfile.TemporaryDirectory() as folder:
        write_dumps(job.hung(), folder)
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        print(f"{arguments.ranks} dumps, {size / 1e6:.0f} MB", flush=True)
        ours, said = measure("-m", "stepwatch", "diagnose", folder)
        assert said.startswith(f"STALL culprit: rank {CULPRIT}, "), said[:300]
        print(f"stepwatch diagnose {ours:8.1f} s of CPU time", flush=True)
        theirs, _ = measure("-m", "torch.distributed.flight_recorder.fr_trace", folder)
        print(f"torchfrtrace       {theirs:8.1f} s, {theirs / ours:.1f} times as long")


if __name__ == "__main__":
    main()
