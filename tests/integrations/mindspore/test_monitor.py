"""MindSpore has an environment of its own, so its jobs run in other processes."""

import json
import os
from pathlib import Path

import pytest

from tests.support.ranks import ROOT, Process, free_port

pytestmark = pytest.mark.mindspore
BIN = Path(os.environ.get("STEPWATCH_MINDSPORE_ENV", ROOT / ".venv-mindspore"), "bin")
JOBS = Path(__file__).with_name("jobs.py")
# The state and percentage at the end, then the batches: of training, done, and planned.
ENDS = {
    "plain": ("finished", 100, 12, 12, 12),
    "fit": ("finished", 100, 20, 26, 26),
    "resumed": ("finished", 100, 20, 26, 26),
    "evaluate": ("finished", 100, 0, 7, 7),
    "ignored_sink": ("finished", 100, 12, 12, 12),
    "sink": ("finished", 100, 20, 20, 20),
    "failed": ("failed", 25, 3, 3, 12),
    "stalled": ("finished", 100, 40, 40, 40),
}


def run(command, folder):
    # Without MS_WORKER_IP, msrun's workers would listen on the machine's outer address.
    env = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "MS_WORKER_IP": "127.0.0.1"}
    with Process(command, env, folder) as process:
        outcome = process.wait(300)
    assert outcome.status == 0 and not outcome.having("training goes on"), outcome.output
    return outcome.output


def updates(folder, name, rank=0):
    """What the sink got, and then the monitor's last reading."""
    return json.loads((folder / f"{name}-{rank}.json").read_text())


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mindspore")
    return folder, run([BIN / "python", JOBS, *ENDS, "stopped"], folder)


@pytest.mark.parametrize("name", ENDS)
def test_the_plan_is_right_from_the_first_update_and_every_batch_is_counted(jobs, name):
    first, *_, last, _ = sent = updates(jobs[0], name)
    fields = ("state", "percent", "train_step", "step", "steps")
    assert tuple(last[field] for field in fields) == pytest.approx(ENDS[name])
    assert first["steps"] == last["steps"]
    percents = [each["percent"] for each in sent]
    assert percents == sorted(percents)


def test_a_job_that_asks_to_stop_has_finished(jobs):
    last = updates(jobs[0], "stopped")[-1]
    assert (last["state"], last["train_step"]) == ("finished", 8)


def test_a_stall_is_named_with_its_line_and_there_is_an_eta(jobs):
    lines = JOBS.read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "Hangs here" in text)
    log = jobs[1].split("=== stalled")[1].split("=== ")[0]
    assert "STALL" in log and f"jobs.py:{line}" in log and "ETA" in log
    assert jobs[1].count("STALL culprit") <= 1 and "epoch time" not in jobs[1]


def test_a_checkpoint_is_no_part_of_a_step(jobs):
    (log,) = (jobs[0] / "plain").glob("events/*/rank-0.jsonl")
    assert '"checkpoint"' in log.read_text()


def test_under_msrun_rank_0_tells_the_sinks_and_a_rank_that_hangs_shows_its_line(tmp_path):
    launch = [BIN / "msrun", "--worker_num=2", "--local_worker_num=2", "--join=True"]
    address = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    run([*launch, *address, JOBS, "two_ranks"], tmp_path)
    leader, other = (updates(tmp_path, "two_ranks", rank) for rank in (0, 1))
    assert [each["state"] for each in leader[-2:]] == ["finished"] * 2
    assert [(each["state"], each["train_step"]) for each in other] == [("finished", 40)]
    logs = [(tmp_path / f"worker_{rank}.log").read_text() for rank in (0, 1)]
    assert "STALL on rank 1" in logs[1] and "in <lambda>" in logs[1]
    assert "culprit: rank 0" not in logs[0], "it only waits"
