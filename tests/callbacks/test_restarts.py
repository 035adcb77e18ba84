import json
import re
import threading
from pathlib import Path

import pytest

from stepwatch._cli import main
from stepwatch.integrations.loop import TimeMonitor, track
from stepwatch.reports.load.run_record import find_run_folder, read_run
from stepwatch.runtime.progress import job_watch
from tests.support.forked import run_cases


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("restarts")


@pytest.fixture(scope="module")
def outcomes(folder):
    return run_cases("tests.callbacks.restart_cases", folder)


def story(location):
    record = read_run(find_run_folder(location))
    return record, [(each.first_step, each.last_step, each.ending) for each in record.attempts]


def test_a_preempted_job_says_what_its_restarts_cost(outcomes, folder, capsys):
    record, attempts = story(folder / "preempted/run")
    assert attempts == [(0, 55, "interrupted"), (30, 85, "interrupted"), (60, 100, "finished")]
    goodput = record.progress.goodput
    assert (goodput, goodput.redone_steps) == (record.job.goodput, 50)
    lasted = record.attempts[-1].ended - record.attempts[0].began
    assert goodput.wall_seconds == pytest.approx(lasted, abs=0.05)
    assert goodput.checkpoint_every_steps >= 1
    line = outcomes["preempted"].having("JOB: ")[-1].removeprefix("stepwatch: ")
    assert line.startswith(f"JOB: 3 attempts, goodput {goodput.share:.0%}: ")
    assert outcomes["preempted"].having("| epoch 1/2") == []
    assert main(["watch", str(folder / "preempted/run"), "--once"]) == 0
    assert line in capsys.readouterr().out


def test_a_kill_counts_to_the_last_heartbeat_and_an_abort_keeps_its_cause(outcomes, folder):
    record, attempts = story(folder / "killed_and_aborted/run")
    assert attempts == [(0, 40, "killed"), (30, 70, "aborted"), (60, 100, "finished")]
    assert re.fullmatch(
        r"STALL culprit: rank 0, in upload at step 71: \S+ in hang \(host \S+\)",
        record.attempts[1].cause,
    )
    assert record.job.goodput.seconds["stalls"] >= 1


def test_a_kill_that_follows_sigterm_is_an_interruption(outcomes, folder, capsys):
    record, attempts = story(location := folder / "killed_after_its_notice/run")
    assert (record.condition, attempts) == ("interrupted", [(0, 40, "interrupted")])
    assert main(["watch", str(location), "--once"]) == 1
    assert "INTERRUPTED" in capsys.readouterr().out


def test_the_schedulers_id_joins_its_own_attempts_and_no_others(outcomes, folder):
    _, attempts = story(folder / "requeued_with_default_folders/stepwatch")
    assert attempts == [(0, 20, "interrupted"), (0, 100, "finished")]


def test_a_slow_search_for_earlier_attempts_does_not_undo_the_end(monkeypatch, without_reports):
    goodput_of, is_filing = job_watch.goodput_of, threading.Event()

    def slow_at_first(attempts):
        if not is_filing.is_set():
            is_filing.set()
            threading.Event().wait(0.3)
        return goodput_of(attempts)

    monkeypatch.setattr(job_watch, "goodput_of", slow_at_first)
    with track(TimeMonitor(output_dir="run"), steps=2) as run:
        for _ in run.train(range(2)):
            assert is_filing.wait(30)
    [attempt] = json.loads(Path("run/job.json").read_text())["attempts"]
    assert (attempt["last_step"], attempt["ending"]) == (2, "finished")
