import importlib.util
import json
import sys

import pytest

from stepwatch.integrations.sinks import MLflowSink
from tests.support.needs import need_module
from tests.support.ranks import run_python


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    for name in ("mlflow", "sqlalchemy", "alembic"):
        need_module(name)
    folder = tmp_path_factory.mktemp("mlflow")
    run_python(["-m", "tests.integrations.sinks.mlflow_job"], cwd=folder)
    return json.loads((folder / "seen.json").read_text())


def test_example_logs_to_the_active_run(seen):
    assert seen["example"]["stepwatch/percent"] == 100
    assert seen["example"]["stepwatch/step_seconds"] > 0
    assert seen["example"]["stepwatch.state"] == "finished"


def test_a_spawned_rank_logs_to_its_parents_run_and_store(seen):
    assert seen["spawned"].items() >= {
        ("stepwatch/percent", 42.9),
        ("stepwatch/eta_seconds", 161.4),
        ("stepwatch/data_seconds", 0.025),
        ("stepwatch/stalled", 1),
        ("stepwatch.alert", "STALL on rank 0: 31 s in data"),
    }


def test_a_named_run_keeps_a_later_stage_apart(seen):
    assert seen["spawned"]["stepwatch/test/percent"] == 5


def test_beside_lightnings_logger_a_key_has_one_step_axis(seen):
    history = seen["with the logger"]
    assert [8, 100] in history
    assert all(percent == pytest.approx(100 * step / 8, abs=0.2) for step, percent in history)


def test_failures_name_their_cause_but_no_password(seen):
    assert "has no run" in seen["outside"]
    assert seen["unknown run"] == "mlflow: RESOURCE_DOES_NOT_EXIST"
    assert seen["down"] == "mlflow: Connection refused"


def test_a_missing_client_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "mlflow", raising=False)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"stepwatch\[mlflow\]"):
        MLflowSink()


def test_wrong_run_id():
    with pytest.raises(ValueError, match="not 7"):
        MLflowSink(7)
