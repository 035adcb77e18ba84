"""Progress, ETA and phase times as metrics of the active MLflow run.

MLFLOW_TRACKING_URI=sqlite:///mlflow.db python examples/sink_mlflow.py
"""

import time

import mlflow

from stepwatch.integrations.loop import TimeMonitor, track
from stepwatch.integrations.sinks import MLflowSink

monitor = TimeMonitor(sinks=[MLflowSink()])
with mlflow.start_run(run_name="stepwatch-example"), track(monitor, epochs=1) as run:
    for _batch in run.train(range(30)):
        time.sleep(0.05)  # Your training step.
