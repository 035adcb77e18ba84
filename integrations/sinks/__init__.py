"""Sinks put a run's progress into an orchestrator's UI: `TimeMonitor(sinks=[PrefectSink()])`."""

from ...runtime.progress.platform_sinks import ArgoSink, KubeflowSink
from ...runtime.progress.sink_errors import SinkError
from ._celery import CelerySink
from ._mlflow import MLflowSink
from ._prefect import PrefectSink
from ._prometheus import PrometheusSink
from ._webhook import WebhookSink

__all__ = [
    "ArgoSink",
    "CelerySink",
    "KubeflowSink",
    "MLflowSink",
    "PrefectSink",
    "PrometheusSink",
    "SinkError",
    "WebhookSink",
]
