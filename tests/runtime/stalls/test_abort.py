"""on_stall="abort" in a job of one process."""

import json
import signal
import sys
from pathlib import Path

import pytest

from tests.support.ranks import run_python

JOB = """
import ctypes, time
from stepwatch.integrations.loop import TimeMonitor, track

sinks = [lambda progress: print("sent", progress.state, flush=True)]
limits = {{"stall_seconds": 1, "stall_factor": 0, "abort_seconds": 0}}
with track(TimeMonitor(on_stall="abort", sinks=sinks, output_dir="run", **limits)) as run:
    for step in run.train(range(10)):
        if step == 5:
            time.sleep(0.5)
            {hang}(600)
"""


def test_the_evidence_is_written_and_then_the_job_ends_with_status_86():
    outcome = run_python(["-c", JOB.format(hang="time.sleep")], check=False)

    assert outcome.status == 86, outcome.output
    assert outcome.having("STALL culprit: rank 0, in other at step 6: <string>:")
    assert outcome.having("sent")[-1] == "sent failed"
    assert len(list(Path("run/stalls").glob("*.json"))) == 1
    assert json.loads(Path("run/progress.json").read_text())["state"] == "failed"
    assert outcome.having("failed after")[0].rpartition(": ")[2].startswith("unfinished step")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the sentinel process")
def test_a_job_that_holds_the_gil_is_killed_from_outside():
    outcome = run_python(["-c", JOB.format(hang="ctypes.PyDLL(None).sleep")], check=False)

    assert outcome.status == -signal.SIGKILL, outcome.output
    (evidence,) = Path("run/stalls").glob("*-gil.txt")
    assert 'File "<string>", line 11' in evidence.read_text()
