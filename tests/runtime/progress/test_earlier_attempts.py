import json

import pytest
from msgspec.structs import replace

from stepwatch.formats.job import Attempt, Job
from stepwatch.formats.run_folder import RunFolder
from stepwatch.runtime.progress.earlier_attempts import Resumed, continues, find_earlier_attempts
from stepwatch.runtime.progress.goodput import goodput_of

COMMON = {"folder": "/runs/a", "command": "train", "total_steps": 100, "host": "elsewhere"}
LAST = Attempt(
    run_id="1",
    began=0,
    ended=600,
    ending="interrupted",
    last_step=50,
    launch="first",
    seconds={"work": 600},
    **COMMON,
)
NEW = Attempt(run_id="2", began=700, ended=700, first_step=30, launch="second", **COMMON)
ELSEWHERE = {"folder": "/runs/b", "command": "train --resume"}
IN_SLURM = {"scheduler_id": "SLURM_JOB_ID=7"}


@pytest.mark.parametrize(
    ("last", "new", "resumed"),
    [
        ({}, {}, {}),
        ({}, {"command": "train --resume"}, {}),
        ({}, {"first_step": 0}, {}),
        ({"ending": "running"}, {"first_step": 54}, {}),
        ({"ending": "finished"}, {"first_step": 50}, {}),
        ({"ending": "retried"}, {"launch": "first", "first_step": 0}, {}),
        (IN_SLURM, ELSEWHERE | IN_SLURM, {}),
        ({}, ELSEWHERE, {"run_id": "1"}),
        ({}, ELSEWHERE, {"folder_of_runs": "/runs"}),
    ],
)
def test_these_are_one_job(last, new, resumed):
    assert continues(replace(NEW, **new), [replace(LAST, **last)], Resumed(**resumed))


@pytest.mark.parametrize(
    ("why", "last", "new", "resumed"),
    [
        ("the job was done", {"ending": "finished", "last_step": 100}, {"first_step": 100}, {}),
        ("it stopped early, and is run again", {"ending": "finished"}, {}, {}),
        ("it still runs", {"ending": "running", "ended": 705}, {}, {}),
        ("other arguments", {}, {"first_step": 0, "command": "train --lr 1"}, {}),
        ("another length", {}, {"first_step": 0, "total_steps": 7}, {}),
        ("a sweep's next fit", {}, {"first_step": 0, "launch": "first"}, {}),
        ("another folder", {}, {"first_step": 0, "folder": "/runs/b"}, {}),
        ("another scheduler's job", IN_SLURM, ELSEWHERE | {"scheduler_id": "SLURM_JOB_ID=8"}, {}),
        ("it never came so far", {}, {"first_step": 80}, {}),
        ("another run's checkpoint", {}, {}, {"run_id": "0"}),
    ],
)
def test_these_are_not(why, last, new, resumed):
    assert not continues(replace(NEW, **new), [replace(LAST, **last)], Resumed(**resumed))


def store(attempt):
    job = Job(run_id=attempt.run_id, goodput=goodput_of([attempt]), attempts=[attempt])
    RunFolder(attempt.folder).write_json("job.json", job)


def search(new):
    return find_earlier_attempts(new, RunFolder(new.folder), Resumed())


def test_each_trial_of_a_requeued_sweep_finds_its_own_past(tmp_path):
    for trial in "123":
        store(replace(LAST, run_id=trial, folder=f"{tmp_path}/{trial}", command=trial, **IN_SLURM))
    new = replace(NEW, run_id="4", folder=f"{tmp_path}/4", command="2", **IN_SLURM)
    assert [attempt.run_id for attempt in search(new)] == ["2"]


def test_another_ranks_crash_is_why_rank_0_was_terminated(tmp_path):
    store(replace(LAST, folder=str(tmp_path), signal="SIGTERM"))
    crash = {"kind": "crash", "time": 599, "message": "CRASH: rank 3"}
    RunFolder(tmp_path).write_bytes("events/1/rank-3.jsonl", json.dumps(crash).encode())
    (found,) = search(replace(NEW, folder=str(tmp_path)))
    assert (found.ending, found.cause, found.signal) == ("crashed", "CRASH: rank 3", None)


def test_a_damaged_record_starts_a_new_job(tmp_path):
    (tmp_path / "job.json").write_text('{"format": 1, "run_')
    assert search(replace(NEW, folder=str(tmp_path))) == []
