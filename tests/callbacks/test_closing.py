import threading

import pytest

from stepwatch.callbacks import closing
from stepwatch.callbacks.closing import close_run
from stepwatch.formats.run_folder import RunFolder
from stepwatch.runtime.run.run import open_run
from tests.support.waiting import wait_until


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


def recorded_run(folder, stage="fit", rank=0):
    run = open_run(object(), output_dir=folder, rank=rank, world_size=1 + rank)
    run.events.write("start", stage=stage)
    run.events.write("end", state="finished", wall_seconds=3.0)
    return run


def shown(report):
    return report.read_text(encoding="utf-8").partition("<title>")[2].partition(" ")[0]


def test_the_last_callback_to_leave_writes_the_report_once(folder, log, no_faults):
    monitor, profiler = object(), object()
    first, last = (open_run(owner, output_dir=folder) for owner in (monitor, profiler))
    first.events.write("start", stage="fit")
    close_run(first)
    assert not (folder / "report.html").exists()
    close_run(last)
    close_run(last)
    assert shown(folder / "report.html") == last.id
    assert log.lines == [f"stepwatch: results in {folder} (open report.html)"]


def test_other_ranks_write_and_say_nothing(folder, log):
    close_run(recorded_run(folder, rank=1))
    assert (list(folder.glob("*.html")), log.lines) == ([], [])


def test_a_run_that_recorded_nothing_leaves_no_folder(folder, log):
    close_run(open_run(object(), output_dir=folder))
    assert (folder.exists(), log.lines) == (False, [])


def test_a_test_keeps_the_trainings_report_and_a_rerun_moves_it_aside(folder, no_faults):
    close_run(first := recorded_run(folder))
    close_run(recorded_run(folder, stage="test"))
    assert [shown(each) for each in folder.rglob("report.html")] == [first.id]
    close_run(second := recorded_run(folder))
    assert shown(folder / "report.html") == second.id
    assert [shown(each) for each in folder.glob("earlier/*/report.html")] == [first.id]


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
    monkeypatch.setattr(closing, "REPORT_SECONDS", 0.05)
    try:
        close_run(recorded_run(folder))
        assert log.having("`stepwatch report` on that folder makes it")
    finally:
        released.set()
        wait_until(lambda: all(each.name != "stepwatch-report" for each in threading.enumerate()))
