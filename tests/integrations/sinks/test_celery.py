import json
import pickle
import socket
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from stepwatch.integrations.sinks import CelerySink
from tests.integrations.sinks.common import HALFWAY, SECRET, failure_of, run_example
from tests.support.needs import need_module, need_program
from tests.support.ranks import Process, free_port
from tests.support.waiting import wait_until


def listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=10):
        return True
    return False


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("celery")


@pytest.fixture(scope="module")
def env(folder):
    need_module("celery")
    need_module("redis")
    port = free_port()
    redis = [need_program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    url = f"redis://:{SECRET}@127.0.0.1:{port}"
    env = {"CELERY_BROKER_URL": url, "CELERY_RESULT_BACKEND": url}
    worker = [sys.executable, "-m", "celery", "--app", "tests.integrations.sinks.celery_job"]
    options = ["worker", "--pool", "solo", "--without-mingle", "--without-gossip"]
    with Process([*redis, "--requirepass", SECRET], cwd=folder):
        wait_until(lambda: listening(port))
        with Process([*worker, *options], env, folder):
            yield env


@pytest.fixture
def app(env):
    from celery import Celery

    url = env["CELERY_BROKER_URL"]
    with Celery(broker=url, backend=url, set_as_current=False) as app:
        yield app


def test_example_shows_progress_and_then_the_result(env):
    lines = run_example("sink_celery.py", env=env).output.splitlines()
    assert lines[0].startswith("running ")
    assert lines[-2:] == ["finished 100.0", "trained"]


def test_a_spawned_rank_reports_to_its_parents_task(app):
    meta = app.send_task("spawn").get(timeout=200)
    assert (meta["status"], meta["result"]["percent"]) == ("PROGRESS", 42.9)


def test_a_tasks_own_backend_gets_the_progress_with_its_transport_options(app, folder):
    app.send_task("own")
    seen = wait_until(lambda: "".join(map(Path.read_text, folder.glob("own.txt"))), seconds=200)
    assert seen.split() == ["PROGRESS", "PENDING"] * 2


def test_a_late_update_leaves_the_tasks_own_result(app, folder, monkeypatch):
    result = app.send_task("fail")
    with pytest.raises(KeyError):
        result.get(timeout=200)
    pickled = (folder / "sink.pickle").read_bytes()
    assert SECRET.encode() not in pickled
    sink = pickle.loads(pickled)
    for name, value in json.loads((folder / "secrets.json").read_text()).items():
        monkeypatch.setenv(name, value)
    sink(HALFWAY)
    assert app.backend.get_task_meta(result.id, cache=False)["status"] == "FAILURE"


def test_says_when_it_is_in_no_task():
    need_module("celery")
    sink = CelerySink()
    sink.open()
    assert "not inside a task" in failure_of(sink)
