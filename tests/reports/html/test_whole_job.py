"""What the page says about a job of several attempts, and about stalls of every cause."""

import shutil
from typing import get_args

import pytest

from stepwatch import report
from stepwatch.callbacks import TimeMonitor
from stepwatch.formats.run_folder import RunFolder
from stepwatch.formats.stall_report import Cause, RankState
from stepwatch.reports.html.overview import time_spent
from stepwatch.reports.load.run_record import read_run
from tests.integrations.adapters import on_fake_clock
from tests.reports.html.reading import chart_data, text_of
from tests.reports.made_up import MadeUpRun, restarted_job

LAYOUTS = {
    "one folder": lambda root, run_id: root,
    "neighbours": lambda root, run_id: root / run_id,
    "far apart": lambda root, run_id: root / run_id / "results",
}


def finished_job(root, layout="neighbours"):
    run, earlier = restarted_job(lambda run_id: LAYOUTS[layout](root, run_id))
    run.attempt("finished", earlier, first_step=600)
    run.end()
    return run, earlier


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_job_that_was_aborted_twice_shows_both_stalls(tmp_path, layout):
    page = report(finished_job(tmp_path / "job", layout)[0].folder)
    text = text_of(page)
    assert page.headline == "The job took 3 attempts, and its goodput is 30%"
    for said in (
        "Job time 5m25s in 3 attempts",
        "Stalls 2 2m00s in all",
        "1 aborted STALL culprit: rank 0 2m00s 1 to 550 250 1",
        "3 finished 45 s 601 to 1,000 0 0",
        "work that was kept 30% 1m38s lost to stalls 37% 2m00s lost to restarts 15% 50 s",
        "A checkpoint every 12 s (119 steps) would lose least.",
        "1m00s at step 550 of attempt 1",
        "wait_in_attempt(1)",
        "wait_in_attempt(2)",
    ):
        assert said in text
    assert "no stall" not in text
    assert "productive" not in text, "that share is of the last attempt alone"


def test_stalls_still_count_when_their_attempts_folders_are_gone(tmp_path):
    run, earlier = finished_job(tmp_path)
    for attempt in earlier:
        shutil.rmtree(attempt.folder)
    text = text_of(report(run.folder))
    assert "Stalls 2 2m00s in all" in text
    assert "Attempt 2 ended at step 850: aborted (STALL culprit: rank 1)." in text
    assert "See the st" not in text


def test_a_copy_of_the_jobs_folders_keeps_their_stacks(tmp_path):
    run, _ = finished_job(tmp_path / "there")
    (tmp_path / "there").rename(tmp_path / "here")
    assert "wait_in_attempt(1)" in text_of(report(tmp_path / "here" / run.id))


def test_an_interrupted_run_is_neither_failed_nor_uneventful(tmp_path):
    run = MadeUpRun(tmp_path)
    run.train(76)
    run.attempt("interrupted", signal="SIGTERM")
    run.end("interrupted")
    page = report(tmp_path)
    assert page.headline == "The run was interrupted at step 76"
    assert "SIGTERM ended it" in text_of(page)
    assert "Goodput 52% counting start-up" in text_of(page)


@pytest.mark.parametrize("cause", get_args(Cause))
def test_every_cause_of_a_stall_is_named_with_or_without_a_culprit(tmp_path, cause):
    run = MadeUpRun(tmp_path)
    run.train(10)
    culprits = () if cause in ("link", "collective", "unknown") else (1,)
    run.stall(cause=cause, culprits=culprits, message="STALL")
    run.end()
    page = report(tmp_path)
    others = "Rank 1" if culprits else "The job"
    who = {"device": "The device of rank 1", "link": "A link between two ranks"}.get(cause, others)
    assert page.headline.startswith(f"{who} stalled")
    assert "48 s at step 10: " in text_of(page)
    assert ('class="tag">culprit' in page.html) == bool(culprits)


def test_ranks_share_a_row_only_if_the_same_is_held_against_them(tmp_path):
    run = MadeUpRun(tmp_path, ranks=3)
    offences = ["its GPU reports an error", "its GPU is behind", "its GPU is behind"]
    states = tuple(RankState(rank, "waiting", offence=each) for rank, each in enumerate(offences))
    run.stall(cause="device", culprits=(0, 1, 2), ranks=states, stacks=())
    text = text_of(report(tmp_path))
    assert "rank 0 culprit waiting; its GPU reports an error" in text
    assert "ranks 1-2 culprit waiting; its GPU is behind" in text
    assert "See the stall" in text


def test_the_longest_stall_keeps_its_stack_however_many_follow(tmp_path):
    run = MadeUpRun(tmp_path)
    for number in range(13):
        run.train(10)
        run.stall(40 if number else 400, code=f"wait({number})")
    run.end()
    page = report(tmp_path)
    anchor = page.html.partition('class="onward"><a href="#')[2].partition('"')[0]
    assert (
        "wait(0)" in page.html.partition(f'id="{anchor}"')[2].partition('class="stack"')[2][:9000]
    )
    assert page.headline.startswith("Rank 1 stalled the job at step 10 ")
    assert "10 of 13: " in text_of(page)


def test_memory_has_gaps_for_ranks_that_were_not_heard_and_a_leak_is_a_finding(tmp_path):
    run = MadeUpRun(tmp_path, ranks=3)
    for heard in ([500], [510, None, 700], [520, 600, 900]):
        run.train(10)
        run.event("usage", train_step=run.step, samples_per_second=run.step, host_mb=heard)
    run.event("memory", culprit=2, headline="Rank 2's host memory grows steadily", evidence="x")
    run.end()
    page = report(tmp_path)
    usage = chart_data(page)["usage"]
    assert dict(usage["memory"].pop("host")["lines"]) == {
        "rank 0": [500, 510, 520],
        "rank 1": [None, None, 600],
        "rank 2": [None, 700, 900],
    }
    assert (usage["memory"], usage["rates"]) == ({}, {"samples": [10, 20, 30]})
    assert page.headline == "Rank 2's host memory grows steadily"
    assert "Samples/s 20 " in text_of(page)


def test_the_warm_up_is_counted_once(tmp_path):
    clock = on_fake_clock(monitor := TimeMonitor(1, 20, output_dir=tmp_path))
    monitor.on_train_begin()
    monitor.on_epoch_begin(0)
    for index, seconds in enumerate([62] + [2] * 19):
        monitor.on_train_batch_begin(index)
        clock.advance(seconds)
        monitor.on_train_batch_end(index)
    monitor.on_train_end()
    rows = time_spent(read_run(RunFolder(tmp_path), monitor.progress.run_id))
    assert [tuple(row) for row in rows] == [("warm-up", 60, 60, None), ("forward", 40, 40, 2)]
