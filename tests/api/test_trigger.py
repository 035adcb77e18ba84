import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from stepwatch._cli import main
from stepwatch.callbacks.profiler.scheduled_profiler import ScheduledProfiler
from stepwatch.formats.run_folder import RunFolder
from stepwatch.runtime.run.requests import TRIGGERS, Inbox
from tests.callbacks.profiling import recorded_steps, train
from tests.support.waiting import wait_until


def test_simultaneous_triggers_each_get_a_window(capsys, no_faults):
    statuses = []

    def ask(step):
        if step == 0:
            with ThreadPoolExecutor(3) as pool:
                statuses.extend(pool.map(main, [["trigger", "run"]] * 3))

    train(ScheduledProfiler(scheduled=False, warmup=1, active=2, output_dir="run"), 12, each=ask)

    assert statuses == [0, 0, 0]
    assert recorded_steps("run") == [[2, 3], [5, 6], [8, 9]]
    said = capsys.readouterr().out
    for folder, steps in zip(sorted(Path("run/traces").iterdir()), "258", strict=True):
        assert f"will record steps {steps}-{int(steps) + 1} into {folder.resolve()}" in said
    assert not Path("run/triggers").exists()


def test_a_trigger_that_the_run_does_not_reach_gets_a_line(log):
    profiler = ScheduledProfiler(scheduled=False, output_dir="run")
    train(profiler, 1, each=lambda step: main(["trigger", "run"]))

    assert log.warnings == ["stepwatch: no trace of steps 3-5: the run ended at step 1"]


def test_a_folder_of_runs_stands_for_the_run_that_listens(capsys):
    train(ScheduledProfiler(), 1)
    profiler, statuses = ScheduledProfiler(scheduled=False), []

    train(profiler, 1, each=lambda step: statuses.append(main(["trigger", "stepwatch"])))

    assert statuses == [0]
    assert "the job will record steps 3-5" in capsys.readouterr().out


def heartbeat(**changes):
    Inbox(RunFolder("run"), "id", TRIGGERS).beat()
    path = Path("run/triggers/listening.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def killed_job():
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as process:
        heartbeat(pid=process.pid)


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda: None, "no such folder"),
        (lambda: os.mkdir("run"), "not the folder of a running job"),
        (lambda: Path("run").touch(), "not the folder of a running job"),
        (lambda: train(ScheduledProfiler(output_dir="run"), 0), "no such folder|not the folder"),
        (killed_job, "is gone"),
        (lambda: heartbeat(machine="other", time=time.time() - 3600), "has been silent"),
        (lambda: heartbeat(pid="x"), "not a file that stepwatch wrote"),
    ],
)
def test_a_folder_that_is_no_live_run_fails_without_waiting(prepare, cause, capsys):
    prepare()
    capsys.readouterr()
    before = sorted(Path().rglob("*"))

    assert main(["trigger", "run", "--timeout", "inf"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(Path("run").resolve()) in line
    assert any(each in line for each in cause.split("|"))
    assert sorted(Path().rglob("*")) == before


def test_a_frozen_job_is_given_up_and_the_request_withdrawn(capsys):
    heartbeat()

    assert main(["trigger", "run", "--timeout", "0.1"]) == 2
    assert "did not answer within 0.1 s" in capsys.readouterr().err
    assert os.listdir("run/triggers") == ["listening.json"]


def test_a_run_that_ends_meanwhile_ends_the_wait(capsys):
    inbox = Inbox(RunFolder("run"), "id", TRIGGERS)
    inbox.beat()
    with ThreadPoolExecutor(1) as pool:
        status = pool.submit(main, ["trigger", "run"])
        wait_until(inbox.new_requests)
        inbox.close()

    assert status.result() == 2
    assert "the run ended before" in capsys.readouterr().err
