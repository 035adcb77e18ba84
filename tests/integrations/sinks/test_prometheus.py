import json
import pickle
import subprocess
from dataclasses import replace

import pytest

from stepwatch.formats.progress import Goodput, Progress
from stepwatch.integrations.sinks import PrometheusSink
from tests.integrations.sinks.common import EXAMPLES, HALFWAY, fetch, run_example
from tests.support.needs import need_module, need_program
from tests.support.ranks import Process, free_port
from tests.support.waiting import wait_until

GOODPUT = Goodput(
    attempts=3,
    share=0.19,
    wall_seconds=100,
    seconds={"work": 19, "restarts": 81},
    checkpoint_every_seconds=30,
)
WHOLE_JOB = replace(HALFWAY, goodput=GOODPUT, samples_per_second=40, tokens_per_second=4e3)


@pytest.fixture(autouse=True)
def _client():
    need_module("prometheus_client")


def samples(text, run):
    from prometheus_client.parser import text_string_to_metric_families

    return [
        sample
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.labels.get("run") == run
    ]


def values(text, run):
    return {
        (name, labels.get("state") or labels.get("phase")): value
        for name, labels, value, *_ in samples(text, run)
    }


def test_node_exporter_serves_two_jobs_on_one_host(tmp_path):
    exporter = need_program("prometheus-node-exporter", "node_exporter")
    awkward = 'a"} 1\nother{b="\\ é'
    sink = PrometheusSink(tmp_path / "metrics/job.prom", labels={"note": awkward})
    pickle.loads(pickle.dumps(sink))(replace(HALFWAY, state="stalled"))
    run_example("sink_prometheus.py")
    address = f"127.0.0.1:{free_port()}"
    options = [
        f"--web.listen-address={address}",
        "--collector.disable-defaults",
        "--collector.textfile",
        f"--collector.textfile.directory={tmp_path / 'metrics'}",
    ]
    with Process([exporter, *options]):
        text = wait_until(lambda: fetch(f"http://{address}/metrics"))
    assert "node_textfile_scrape_error 0" in text
    assert {sample.labels["note"] for sample in samples(text, "job")} == {awkward}
    assert values(text, "job").items() >= {
        (("stepwatch_progress_ratio", None), 0.429),
        (("stepwatch_eta_seconds", None), 161.4),
        (("stepwatch_phase_seconds", "data"), 0.025),
        (("stepwatch_last_step_seconds", None), 0.25),
        (("stepwatch_last_step_timestamp_seconds", None), 1.7e9),
        (("stepwatch_state", "stalled"), 1),
        (("stepwatch_state", "running"), 0),
    }
    example = values(text, "example")
    assert example["stepwatch_progress_ratio", None] == example["stepwatch_state", "finished"] == 1
    assert example["stepwatch_last_step_seconds", None] > 0


def test_as_a_collector_it_leaves_out_what_is_unknown():
    from prometheus_client import CollectorRegistry

    sink, registry = PrometheusSink(), CollectorRegistry()
    registry.register(sink)
    assert list(registry.collect()) == []
    sink(Progress(train_step=7))
    assert registry.get_sample_value("stepwatch_train_step") == 7
    assert registry.get_sample_value("stepwatch_progress_ratio") is None


def test_the_whole_job_has_its_gauges(tmp_path):
    PrometheusSink("job.prom")(WHOLE_JOB)
    assert values((tmp_path / "job.prom").read_text(), "job").items() >= {
        (("stepwatch_goodput_ratio", None), 0.19),
        (("stepwatch_attempts", None), 3),
        (("stepwatch_job_seconds", "restarts"), 81),
        (("stepwatch_tokens_per_second", None), 4e3),
    }


def promtool(*arguments, text=None):
    command = [need_program("promtool"), *arguments]
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_accepts_the_metrics_and_the_rules_fire_on_them(tmp_path):
    series = []
    for state in ("running", "stalled", "finished"):
        PrometheusSink(f"{state}.prom")(replace(WHOLE_JOB, state=state))
        text = (tmp_path / f"{state}.prom").read_text()
        for line in text.splitlines():
            name, _, value = line.rpartition(" ")
            value = "0" if "timestamp" in name else value  # promtool's clock starts at 0.
            series += [] if line[0] == "#" else [{"series": name, "values": f"{value}x10"}]
    promtool("check", "metrics", text=text)

    def firing(time, *alerts):
        labels = [f'{{alertname="{name}", run="{run}"}}' for name, run in alerts]
        return {
            "expr": 'sum by (alertname, run) (ALERTS{alertstate="firing"})',
            "eval_time": time,
            "exp_samples": [{"labels": each, "value": 1} for each in labels],
        }

    stalled = ("TrainingStalled", "stalled")
    checks = [
        firing("2m", stalled),
        firing("7m", stalled, ("TrainingSilent", "running"), ("TrainingSilent", "stalled")),
    ]
    suite = {
        "rule_files": [str(EXAMPLES / "prometheus_alerts.yml")],
        "tests": [{"interval": "1m", "input_series": series, "promql_expr_test": checks}],
    }
    (tmp_path / "suite.yml").write_text(json.dumps(suite))
    promtool("test", "rules", "suite.yml")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"path": "metrics.txt"}, "ends in .prom.*'metrics.txt'"),
        ({"labels": {"my team": "a"}}, "'my team'"),
        ({"labels": {"state": "a"}}, "not 'state'"),
        ({"labels": ["team"]}, "mapping"),
    ],
)
def test_wrong_arguments(arguments, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        PrometheusSink(**arguments)
