import pickle
from dataclasses import replace

from stepwatch.formats.progress import Progress
from stepwatch.integrations.sinks import ArgoSink, KubeflowSink
from stepwatch.runtime.progress.platform_sinks import sinks_from_environment
from tests.integrations.sinks.common import HALFWAY, failure_of, run_example
from tests.support.ranks import run_python


def test_writes_each_whole_percentage_once_and_never_rounds_up(tmp_path, monkeypatch):
    monkeypatch.setenv("ARGO_PROGRESS_FILE", str(tmp_path / "progress"))
    sink = pickle.loads(pickle.dumps(ArgoSink()))
    for percent in (None, 0.0, 42.1, 42.9, 99.99):
        sink(replace(HALFWAY, percent=percent))
    sink(Progress(percent=100.0, state="finished"))
    assert (tmp_path / "progress").read_text() == "0/100\n42/100\n99/100\n100/100\n"


def test_says_when_it_is_not_in_argo():
    assert "$ARGO_PROGRESS_FILE is not set" in failure_of(ArgoSink())


def test_the_environment_switches_sinks_on_but_never_twice(monkeypatch):
    assert sinks_from_environment() == []
    monkeypatch.setenv("ARGO_PROGRESS_FILE", "progress")
    monkeypatch.setenv("KUBEFLOW_TRAINER_SERVER_URL", "https://127.0.0.1")
    assert list(map(type, sinks_from_environment())) == [ArgoSink, KubeflowSink]
    assert list(map(type, sinks_from_environment([ArgoSink(), print]))) == [KubeflowSink]
    assert list(map(type, sinks_from_environment(served=["wandb", "kubeflow"]))) == [ArgoSink]


def test_importing_the_sinks_imports_no_client():
    clients = {"prefect", "mlflow", "celery", "prometheus_client", "torch"}
    code = f"import sys, stepwatch.integrations.sinks; print({clients} & set(sys.modules))"
    assert run_python(["-c", code]).output == "set()\n"


def test_example(tmp_path):
    run_example("sink_argo.py", env={"ARGO_PROGRESS_FILE": "progress"})
    done = [int(line.removesuffix("/100")) for line in (tmp_path / "progress").read_text().split()]
    assert done == sorted(done)
    assert done[-1] == 100
