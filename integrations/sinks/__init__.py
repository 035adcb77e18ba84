"""Sinks put a run's progress into an orchestrator's UI: `TimeMonitor(sinks=[PrefectSink()])`."""

import os
from collections.abc import Callable, Iterable

from ...formats.progress import Progress
from . import _argo, _kubeflow
from ._argo import ArgoSink
from ._celery import CelerySink
from ._errors import SinkError
from ._kubeflow import KubeflowSink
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
_SWITCHES: dict[str, type[ArgoSink | KubeflowSink]] = {
    _argo.FILE_VARIABLE: ArgoSink,
    _kubeflow.URL_VARIABLE: KubeflowSink,
}


def sinks_from_environment(besides: Iterable[object] = ()) -> list[Callable[[Progress], None]]:
    """The sinks that this pod's environment switches on, except kinds already in `besides`."""
    given = list(besides)
    return [
        kind()
        for variable, kind in _SWITCHES.items()
        if os.environ.get(variable) and not any(isinstance(sink, kind) for sink in given)
    ]
