import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest

from stepwatch.formats.run_folder import RunFolder
from stepwatch.runtime.ranks.store import Store, own_connection
from stepwatch.runtime.run.run import open_run
from tests.support.ranks import store_on_loopback

MONITOR, PROFILER = object(), object()


@pytest.fixture(params=["local", "memory"])
def location(request, tmp_path):
    return str(tmp_path / "run [1]") if request.param == "local" else f"memory://{tmp_path.name}"


def test_callbacks_share_a_run_and_the_next_run_is_another(tmp_path):
    threads = set(threading.enumerate())
    monitor, profiler = open_run(MONITOR, root=tmp_path), open_run(PROFILER, root=tmp_path)
    assert monitor.folder.location == str(tmp_path / "stepwatch" / profiler.id)
    assert monitor.signals is profiler.signals
    assert [monitor.close(), profiler.close(), profiler.close()] == [False, True, False]
    later = open_run(MONITOR, root=tmp_path)
    later.close()
    assert later.id != monitor.id
    assert set(threading.enumerate()) <= threads


def test_a_run_that_was_never_closed_is_not_joined_by_its_own_callback():
    abandoned, fresh = open_run(MONITOR), open_run(MONITOR)
    assert abandoned.id != fresh.id
    assert abandoned.close() and fresh.close()


def test_fits_on_two_threads_are_two_runs():
    first = open_run(MONITOR)
    with ThreadPoolExecutor(1) as other_thread:
        second = other_thread.submit(open_run, object()).result()
    profiler = open_run(PROFILER)
    assert second.id != first.id == profiler.id
    assert [each.close() for each in (first, second, profiler)] == [False, True, True]


def test_events_are_all_there_after_the_close(location):
    run = open_run(MONITOR, output_dir=location)
    for step in range(3):
        run.events.write("pace", train_step=step)
    run.close()
    lines = run.folder.read_bytes(f"events/{run.id}/rank-0.jsonl").splitlines()
    events = [json.loads(line) for line in lines]
    assert [(each["format"], each["train_step"]) for each in events] == [(1, 0), (1, 1), (1, 2)]


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, log):
    (tmp_path / "file").touch()
    run = open_run(MONITOR, output_dir=tmp_path / "file" / "run")
    run.events.write("start")
    run.events.write("end")
    run.close()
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


def test_the_store_never_waits_for_a_missing_key():
    server = store_on_loopback()
    store = Store(own_connection(server), "ours/")
    for key in "ace":
        store.set(key, key.encode())
    assert store.get("b") is None
    assert store.get_many(list("abcde")) == [b"a", None, b"c", None, b"e"]
    assert [store.set_if_absent("id", value) for value in (b"1", b"2")] == [b"1", b"1"]
    assert server.get("ours/a") == b"a"


@pytest.mark.parametrize("location", ["run", "memory://in-a-transaction"])
def test_writes_stay_out_of_a_checkpoints_transaction(location):
    folder = RunFolder(location)
    with fsspec.core.url_to_fs(location)[0].transaction as checkpoint:
        folder.write_bytes("ours", b"whole")
        assert not checkpoint.files
    assert folder.read_bytes("ours") == b"whole"
