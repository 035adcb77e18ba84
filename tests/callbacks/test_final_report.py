import threading
import time

import msgspec
import pytest

from stepwatch._cli import main
from stepwatch.callbacks import final_report
from stepwatch.callbacks.final_report import leave_run
from stepwatch.formats.events import EndEvent, FindingEvent, PaceEvent, StartEvent
from stepwatch.formats.run_folder import RunFolder
from tests.runtime.test_run import joined
from tests.support.waiting import wait_until


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


def recorded_run(folder, stage="fit", rank=0):
    run, member = joined(object(), rank=rank, world_size=1 + rank)
    run.output(str(folder)).record(StartEvent(stage=stage))
    run.output(str(folder)).record(EndEvent(state="finished", wall_seconds=3.0))
    return run, member


def close_run(membership):
    leave_run(*membership)


def shown(report):
    return report.read_text(encoding="utf-8").partition("<title>")[2].partition(" ")[0]


def test_the_last_callback_to_leave_writes_the_report_once(folder, log, no_faults):
    first, last = joined(folder), joined(folder)
    first[0].output(str(folder)).record(StartEvent(stage="fit"))
    close_run(first)
    assert not (folder / "report.html").exists()
    close_run(last)
    close_run(last)
    assert shown(folder / "report.html") == last[0].id
    assert log.lines == [f"stepwatch: results in {folder} (open report.html)"]


def test_other_ranks_write_and_say_nothing(folder, log):
    close_run(recorded_run(folder, rank=1))
    assert (list(folder.glob("*.html")), log.lines) == ([], [])


def test_a_run_that_recorded_nothing_leaves_no_folder(folder, log):
    run, member = joined(folder)
    run.output(str(folder))
    leave_run(run, member)
    assert (folder.exists(), log.lines) == (False, [])


def test_a_test_keeps_the_trainings_report_and_a_rerun_moves_it_aside(folder, no_faults):
    close_run(first := recorded_run(folder))
    close_run(recorded_run(folder, stage="test"))
    assert [shown(each) for each in folder.rglob("report.html")] == [first[0].id]
    close_run(second := recorded_run(folder))
    assert shown(folder / "report.html") == second[0].id
    assert [shown(each) for each in folder.glob("earlier/*/report.html")] == [first[0].id]


def test_a_full_disk_costs_one_warning(folder, log, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(RunFolder, "write_bytes", full)
    close_run(recorded_run(folder))
    [warning] = log.warnings
    assert f"{folder} failed (OSError: No space left on device)" in warning
    assert log.lines[-1] == f"stepwatch: results in {folder}"


def test_a_disk_that_hangs_does_not_hold_the_job(folder, log, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(RunFolder, "write_bytes", lambda *_: released.wait())
    monkeypatch.setattr(final_report, "REPORT_SECONDS", 0.05)
    try:
        close_run(recorded_run(folder))
        assert log.having("`stepwatch report` on that folder makes it")
    finally:
        released.set()
        wait_until(lambda: all(each.name != "stepwatch-files" for each in threading.enumerate()))


@pytest.mark.parametrize(
    ("events", "is_small"),
    [
        ([EndEvent(state="finished", wall_seconds=300.0)], True),
        ([EndEvent(state="failed", wall_seconds=3.0)], True),
        ([EndEvent(state="finished", wall_seconds=700.0)], False),
        ([FindingEvent(kind="stall", seconds=30.0)], False),
    ],
)
def test_only_a_long_or_stalled_run_pays_for_its_own_plotly(folder, events, is_small, no_faults):
    run, member = joined(folder)
    pace = PaceEvent(train_step=9, steps=9, step_seconds=0.1)
    for event in (StartEvent(stage="fit"), pace, *events):
        run.output(str(folder)).record(msgspec.structs.replace(event, time=time.time()))
    leave_run(run, member)
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert ("file:" in page, len(page) < 40_000) == (is_small, is_small)
    assert main(["report", str(folder)]) == 0
    assert "file:" not in (folder / "report.html").read_text(encoding="utf-8")
