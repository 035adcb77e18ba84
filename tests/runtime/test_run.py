import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest

from stepwatch.formats.events import Event, PauseEvent
from stepwatch.formats.run_folder import RunFolder
from stepwatch.runtime.run.loop import Loop
from stepwatch.runtime.run.output import Output
from stepwatch.runtime.run.run import Member, run_of
from tests.support.waiting import wait_until


def joined(owner, **place):
    run, member = run_of(Loop(owner=owner, framework="test", **place)), Member()
    run.join(member)
    return run, member


def leave(run, member):
    """Whether that ended the run."""
    concluded = []
    run.output(None)
    run.leave(member, concluded.append)
    return bool(concluded)


@pytest.fixture(params=["local", "memory"])
def location(request, tmp_path):
    return str(tmp_path / "run [1]") if request.param == "local" else f"memory://{tmp_path.name}"


def test_callbacks_share_a_run_and_the_next_run_is_another(tmp_path):
    threads, trainer = set(threading.enumerate()), object()
    monitor, profiler = joined(trainer, root=tmp_path), joined(trainer, root=tmp_path)
    run = monitor[0]
    assert run is profiler[0]
    assert run.output(None).folder.location == str(tmp_path / "stepwatch" / run.id)
    assert [leave(*monitor), leave(*profiler), leave(*profiler)] == [False, True, False]
    later = joined(trainer, root=tmp_path)
    assert leave(*later) and later[0].id != run.id
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_fits_on_two_threads_are_two_runs():
    trainer = object()
    first = joined(trainer)
    with ThreadPoolExecutor(1) as other_thread:
        second = other_thread.submit(joined, trainer).result()
    profiler = joined(trainer)
    assert second[0].id != first[0].id == profiler[0].id
    assert [leave(*each) for each in (first, second, profiler)] == [False, True, True]


def test_events_are_all_there_after_a_flush(location):
    output = Output(location, "id", 0)
    for step in range(3):
        output.record(PauseEvent(kind="checkpoint", train_step=step, seconds=1))
    output.flush()
    lines = output.folder.read_bytes("events/id/rank-0.jsonl").splitlines()
    events = [json.loads(line) for line in lines]
    assert [(each["format"], each["train_step"]) for each in events] == [(1, 0), (1, 1), (1, 2)]


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, log):
    (tmp_path / "file").touch()
    output = Output(str(tmp_path / "file" / "run"), "id", 0)
    output.record(Event(kind="start"))
    output.record(Event(kind="end"))
    output.flush()
    assert len(log.lines) == len(log.having("NotADirectoryError")) == 1


def test_a_rerun_moves_earlier_results_aside(location):
    for run_id in ("first", "second"):
        folder = RunFolder(location, run_id)
        for percent in (50, 100):
            folder.claim("progress.json")
            folder.write_json("progress.json", {"run": run_id, "percent": percent})
    assert folder.names() == ["earlier", "progress.json"]
    earlier = json.loads(folder.read_bytes("earlier/before-second/progress.json"))
    assert earlier == {"format": 1, "run": "first", "percent": 100}


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    folder = RunFolder(tmp_path)
    folder.write_bytes("a.json", b"old")

    def fill_disk(path, data):
        Path(path).write_bytes(data[:1])
        raise OSError("no space")

    monkeypatch.setattr(folder.fs, "pipe_file", fill_disk)
    with pytest.raises(OSError, match="no space"):
        folder.write_bytes("a.json", b"new")
    assert os.listdir(tmp_path) == ["a.json"]
    assert folder.read_bytes("a.json") == b"old"


@pytest.mark.parametrize("location", ["run", "memory://in-a-transaction"])
def test_writes_stay_out_of_a_checkpoints_transaction(location):
    folder = RunFolder(location)
    with fsspec.core.url_to_fs(location)[0].transaction as checkpoint:
        folder.write_bytes("ours", b"whole")
        assert not checkpoint.files
    assert folder.read_bytes("ours") == b"whole"
