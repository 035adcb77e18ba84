import pickle
from dataclasses import replace
from datetime import datetime

import pytest

from stepwatch.formats.progress import Progress
from stepwatch.integrations.loop import TimeMonitor, track
from stepwatch.integrations.sinks import KubeflowSink
from tests.integrations.sinks.common import HALFWAY, SECRET, failure_of, run_example
from tests.support.waiting import wait_until


@pytest.fixture
def pod(https, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(SECRET + "\n")
    monkeypatch.setenv("KUBEFLOW_TRAINER_SERVER_URL", f"{https.url}/status")
    monkeypatch.setenv("KUBEFLOW_TRAINER_SERVER_CA_CERT", https.ca_file)
    monkeypatch.setenv("KUBEFLOW_TRAINER_SERVER_TOKEN", str(tmp_path / "token"))
    return https


def statuses(pod):
    return [post.body["trainerStatus"] for post in pod.posts]


def metrics(status):
    return {metric["name"]: metric["value"] for metric in status["metrics"]}


def test_posts_integers_and_metrics_as_strings(pod):
    pickle.loads(pickle.dumps(KubeflowSink()))(HALFWAY)
    (status,) = statuses(pod)
    assert repr((status["progressPercentage"], status["estimatedRemainingSeconds"])) == "(42, 161)"
    assert datetime.strptime(status["lastUpdatedTime"], "%Y-%m-%dT%H:%M:%S%z").year > 2000
    assert metrics(status) == {
        "state": "running",
        "current_step": "84",
        "total_steps": "200",
        "current_epoch": "0",
        "step_seconds": "0.125",
    }


def test_leaves_out_what_is_unknown_and_keeps_the_eta_in_an_int32(pod):
    KubeflowSink()(Progress())
    KubeflowSink()(replace(HALFWAY, eta_seconds=1e30))
    assert set(statuses(pod)[0]) == {"lastUpdatedTime", "metrics"}
    assert statuses(pod)[1]["estimatedRemainingSeconds"] == 2**31 - 1


def test_follows_the_token_as_it_rotates(pod, tmp_path):
    sink = KubeflowSink()
    sink(HALFWAY)
    (tmp_path / "token").write_text("second")
    sink(HALFWAY)
    assert [post.authorization for post in pod.posts] == [f"Bearer {SECRET}", "Bearer second"]


@pytest.mark.parametrize(
    ("variable", "value", "complaint"),
    [
        ("URL", "http://127.0.0.1:1", "must be an https:// URL"),
        ("CA_CERT", "", "CERTIFICATE_VERIFY_FAILED"),
        ("TOKEN", SECRET, "must name a readable file"),
    ],
)
def test_a_wrong_setting_is_named_and_nothing_is_sent(pod, monkeypatch, variable, value, complaint):
    monkeypatch.setenv(f"KUBEFLOW_TRAINER_SERVER_{variable}", value)
    assert complaint in failure_of(KubeflowSink())
    assert pod.posts == []


def test_a_token_that_no_header_can_hold_is_not_quoted(pod, tmp_path):
    (tmp_path / "token").write_text(f"{SECRET}\nmore")
    assert "ValueError" in failure_of(KubeflowSink())


def test_an_outage_costs_one_warning_and_the_newest_state_follows_it(pod, log, monkeypatch):
    monkeypatch.setattr(KubeflowSink, "min_seconds", 0.0)
    pod.status = 503
    with track(TimeMonitor(progress_seconds=0.05), epochs=1) as run:
        for batch in run.train(range(10)):
            if batch == 5:
                wait_until(lambda: len(pod.refused) >= 2)
                pod.status = 200
                wait_until(lambda: 50 in [each["progressPercentage"] for each in statuses(pod)])
    wait_until(lambda: statuses(pod)[-1]["progressPercentage"] == 100)
    assert len(log.having("HTTP 503")) == 1
    assert SECRET not in log.text


def test_a_failure_right_after_an_update_is_not_throttled(pod):
    with pytest.raises(KeyError), track(epochs=1) as run:
        for _ in run.train(range(10)):
            wait_until(lambda: pod.posts)
            raise KeyError
    wait_until(lambda: metrics(statuses(pod)[-1])["state"] == "failed")


def test_example(pod):
    run_example("sink_kubeflow.py")
    assert statuses(pod)[-1]["progressPercentage"] == 100
