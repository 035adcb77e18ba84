"""Lightning's own launchers, under the import name `pytorch_lightning`."""

import json
from pathlib import Path

import pytest

from stepwatch import DistProfiler, TimeMonitor
from tests.integrations.adapters import events, only_file
from tests.support.ranks import run_python

JOB = Path(__file__).with_name("spawned_job.py")


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_two_ranks_report_once_to_a_queue_a_lambda_and_the_logger(strategy, tmp_path):
    outcome = run_python([JOB, strategy], cwd=tmp_path, with_store=True)

    (percents,) = outcome.having("percents")
    assert percents.startswith("percents 0.0 ")
    assert [path.name for path in tmp_path.glob("heard-*")] == ["heard-0"]
    assert len(outcome.having("100.0% | epoch 2/2 | step 30/30")) == 1
    assert outcome.having("training goes on") + outcome.having("STALL") == []
    assert set(outcome.having("modules")) == {"modules False"}

    assert json.loads(only_file("progress.json").read_text())["steps"] == 2 * (15 + 5)
    assert len(list(only_file("events").glob("*/rank-*.jsonl"))) == 2
    assert events("end")[0]["communication"]["comm_seconds"] > 0
    assert "stepwatch/comm_exposed_seconds" in only_file("metrics.csv").read_text()


def test_one_class_serves_both_import_names_in_one_process():
    import lightning.pytorch
    import pytorch_lightning

    for namespace in (lightning.pytorch, pytorch_lightning):
        for callback in (TimeMonitor(), DistProfiler()):
            assert callback in namespace.Trainer(callbacks=callback, logger=False).callbacks
