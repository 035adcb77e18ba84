"""Uses a real MLflow store in the working folder, and writes what it then holds to seen.json."""

import json
import os
from dataclasses import replace
from pathlib import Path

from stepwatch.integrations.sinks import MLflowSink
from tests.integrations.sinks import common
from tests.support.ranks import free_port


def steps_under_lightning(mlflow):
    """Its logger counts optimizer steps from 0, and the sink counts batches."""
    from lightning.pytorch.loggers import MLFlowLogger

    from stepwatch import TimeMonitor
    from tests.support.training import TinyModel, loader, quiet_trainer

    logger = MLFlowLogger(tracking_uri=mlflow.get_tracking_uri())
    options = {"max_epochs": 1, "log_every_n_steps": 1, "accumulate_grad_batches": 2}
    monitor = TimeMonitor(sinks=[MLflowSink(logger.run_id)])
    quiet_trainer(callbacks=[monitor], logger=logger, **options).fit(TinyModel(), loader(8))
    history = logger.experiment.get_metric_history(logger.run_id, "stepwatch/percent")
    return [(metric.step, metric.value) for metric in history]


def main():
    import mlflow

    def last_run():
        data = mlflow.get_run(mlflow.last_active_run().info.run_id).data
        return {**data.metrics, **data.tags}

    def failure_of(*arguments, **options):
        return common.failure_of(MLflowSink(*arguments, **options))

    mlflow.set_tracking_uri(f"sqlite:///{Path('store.db').absolute()}")
    os.environ.pop("MLFLOW_TRACKING_URI", None)  # Older versions do not export it.
    seen = {"outside": failure_of()}
    common.run_example_here("sink_mlflow.py")
    seen["example"] = last_run()

    sink = MLflowSink()
    with mlflow.start_run() as run:
        stalled = replace(common.HALFWAY, state="stalled", alerts=(common.STALL,))
        common.deliver_in_spawned_process(sink, stalled)
    MLflowSink(run.info.run_id)(replace(common.HALFWAY, stage="test", percent=5.0))
    seen["spawned"] = last_run()

    seen["with the logger"] = steps_under_lightning(mlflow)
    seen["unknown run"] = failure_of("0" * 32)
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    down = f"http://me:{common.SECRET}@127.0.0.1:{free_port()}"
    seen["down"] = failure_of("0" * 32, tracking_uri=down)
    Path("seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main()
