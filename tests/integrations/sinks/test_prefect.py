import json
import sys
from types import SimpleNamespace

import pytest

from stepwatch.integrations.sinks import PrefectSink
from tests.integrations.sinks.common import fetch
from tests.support.needs import need_program
from tests.support.ranks import Process, free_port, run_python
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("prefect"), free_port()
    api = f"http://127.0.0.1:{port}/api"
    env = {
        "PREFECT_API_URL": api,
        "PREFECT_HOME": str(folder),
        "PREFECT_SERVER_DATABASE_TIMEOUT": "120",
        "no_proxy": "127.0.0.1",
    }
    options = ["--host", "127.0.0.1", "--port", port, "--no-ui", "--no-services", "--analytics-off"]
    with Process([need_program("prefect"), "server", "start", *options], env, folder) as server:
        wait_until(lambda: fetch(f"{api}/health") or not server.running, seconds=240)
        assert server.running, server.output
        run_python(["-m", "tests.integrations.sinks.prefect_job"], env=env, cwd=folder)
        artifacts = json.loads(fetch(f"{api}/artifacts/filter", b"{}"))
    return {**json.loads((folder / "seen.json").read_text()), "artifacts": artifacts}


def bars(seen, flow, task=None):
    return [
        (each["type"], each["data"], each["description"])
        for each in seen["artifacts"]
        if (each["flow_run_id"], each["task_run_id"]) == (flow, task)
    ]


def test_example_leaves_one_full_bar(seen):
    assert bars(seen, seen["example"]) == [("progress", 100, "fit finished, batch 30/30")]


def test_a_spawned_rank_reports_to_its_parents_task(seen):
    description = "fit running, batch 84/200, ETA 2m41s"
    assert bars(seen, seen["flow"], seen["task"]) == [("progress", 42.9, description)]


def test_a_failed_run_keeps_its_percentage(seen):
    assert bars(seen, seen["flow"]) == [("progress", 60, "fit failed, batch 120/200")]


def test_failures_name_their_cause_but_no_password(seen):
    assert "not inside a Prefect flow" in seen["outside"]
    assert seen["down"] == "prefect: Connection refused"


def test_a_prefect_that_is_too_old_is_refused_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "prefect", SimpleNamespace(__version__="3.1.10"))
    with pytest.raises(ImportError, match=r"needs prefect 3\.1\.11 or later, not 3\.1\.10"):
        PrefectSink()
