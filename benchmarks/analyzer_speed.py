"""Whole-process CPU time of `stepwatch analyze` beside HolisticTraceAnalysis, on the same files.

The input is eight ranks made from the public trace single/nccl-2022-large.json.gz, in the folder
that STEPWATCH_TRACES names. HTA lives in an environment of its own:

    python -m venv hta && hta/bin/pip install HolisticTraceAnalysis
    python -m benchmarks.analyzer_speed --hta-python hta/bin/python
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from isal import igzip

SEED = "single/nccl-2022-large.json.gz"
SEED_INFO = b'"rank": 1, "world_size": 2'

# The nearest that HTA comes to our results: where the time went, and the overlap.
HTA = """
import json, sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
breakdown = analysis.get_temporal_breakdown(visualize=False)
analysis.get_comm_comp_overlap(visualize=False)
print(json.dumps(len(breakdown)))
"""
BARE_DECODE = """
import msgspec, pathlib, sys
from isal import igzip
class Event(msgspec.Struct, gc=False):
    ph: str = ""; cat: str = ""; name: str = ""; pid: int | str = 0; tid: int | str = 0
    ts: float = 0; dur: float = 0; args: msgspec.Raw = msgspec.Raw()
class Trace(msgspec.Struct):
    traceEvents: list[Event]
for path in pathlib.Path(sys.argv[1]).iterdir():
    text = path.read_bytes()
    msgspec.json.decode(igzip.decompress(text) if path.suffix == ".gz" else text, type=Trace)
"""


def read_seed():
    """The text of the seed trace, and what is known to be true of it."""
    folder = Path(os.environ.get("STEPWATCH_TRACES", ""))
    if not (folder / SEED).is_file():
        sys.exit(f"STEPWATCH_TRACES must name a folder that holds {SEED}")
    truth = json.loads((folder / "expected.json").read_text())[SEED]["ranks"][0]
    return igzip.decompress((folder / SEED).read_bytes()), truth


def write_ranks(folder, text, ranks, plain):
    assert SEED_INFO in text
    for rank in range(ranks):
        own = text.replace(SEED_INFO, b'"rank": %d, "world_size": %d' % (rank, ranks), 1)
        name = f"rank{rank}.json" if plain else f"rank{rank}.json.gz"
        Path(folder, name).write_bytes(own if plain else igzip.compress(own))


def measure(command):
    """CPU seconds of the process and all that it started, wall seconds, and its output."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    wall, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(done.stderr)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return cpu, wall, done.stdout


def check(output, truth, ranks):
    (window,) = json.loads(output)["windows"]
    assert len(window["ranks"]) == ranks
    for rank in window["ranks"]:
        assert rank["collectives"] == rank["matched"] == truth["collectives"], rank
        for key in ("comm_us", "compute_us"):
            assert abs(rank[key] / truth[key] - 1) < 1e-3, rank


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hta-python", help="an interpreter that has HolisticTraceAnalysis")
    parser.add_argument("--plain", action="store_true", help="leave the traces uncompressed")
    parser.add_argument("--quick", action="store_true", help="two ranks, one round")
    options = parser.parse_args()
    ranks, rounds = (2, 1) if options.quick else (8, 3)
    text, truth = read_seed()

    with tempfile.TemporaryDirectory() as folder:
        write_ranks(folder, text, ranks, options.plain)
        tools = {
            "stepwatch analyze": [sys.executable, "-m", "stepwatch", "analyze", folder, "--json"],
            "bare msgspec decode": [sys.executable, "-c", BARE_DECODE, folder],
        }
        if options.hta_python:
            tools["HolisticTraceAnalysis"] = [options.hta_python, "-c", HTA, folder]
        runs = {name: [] for name in tools}
        for _ in range(rounds):  # In turns, so that a drift of the machine meets all alike.
            for name, command in tools.items():
                runs[name].append(measure(command))

    check(runs["stepwatch analyze"][0][2], truth, ranks)
    if options.hta_python:
        assert runs["HolisticTraceAnalysis"][0][2].split()[-1] == str(ranks)
    print(f"{ranks} ranks, {ranks * len(text) / 1e6:.0f} MB of JSON, median of {rounds}")
    print(f"{'':24}{'CPU s':>8}{'wall s':>8}{'CPU against stepwatch':>24}")
    ours = statistics.median(run[0] for run in runs["stepwatch analyze"])
    for name, own in runs.items():
        cpu, wall = (statistics.median(run[column] for run in own) for column in (0, 1))
        print(f"{name:24}{cpu:8.2f}{wall:8.2f}{cpu / ours:23.1f}x")
    if not options.hta_python:
        print("HolisticTraceAnalysis was not run: give --hta-python")


if __name__ == "__main__":
    main()
