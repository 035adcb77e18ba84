"""The sinks that every monitor adds by itself, in a pod of Argo Workflows or Kubeflow Trainer."""

import os
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...formats.progress import Progress
from .http_post import is_web_address, post_json
from .sink_errors import SinkError, call_privately
from .sink_worker import Sink

_ARGO_VARIABLE = "ARGO_PROGRESS_FILE"
_KUBEFLOW_VARIABLE = "KUBEFLOW_TRAINER_SERVER_URL"
_CA_FILE_VARIABLE = "KUBEFLOW_TRAINER_SERVER_CA_CERT"
_TOKEN_FILE_VARIABLE = "KUBEFLOW_TRAINER_SERVER_TOKEN"
_LARGEST_INT32 = 2**31 - 1


def sinks_from_environment(
    besides: Collection[object] = (), served: Collection[str] = ()
) -> list[Sink]:
    """Those that the pod switches on, except kinds in `besides` and the platforms in `served`."""
    return [
        kind()
        for platform, variable, kind in (
            ("argo", _ARGO_VARIABLE, ArgoSink),
            ("kubeflow", _KUBEFLOW_VARIABLE, KubeflowSink),
        )
        if os.environ.get(variable) and platform not in served
        if not any(isinstance(sink, kind) for sink in besides)
    ]


@dataclass(eq=False)
class ArgoSink:
    """Writes `N/100` to `$ARGO_PROGRESS_FILE`, which the executor of Argo Workflows polls."""

    _written: str | None = field(default=None, init=False, repr=False)

    def __call__(self, progress: Progress) -> None:
        path = os.environ.get(_ARGO_VARIABLE)
        if not path:
            raise SinkError(f"${_ARGO_VARIABLE} is not set: this is not an Argo Workflows pod")
        if progress.percent is None:
            return
        line = f"{int(progress.percent)}/100\n"
        if line != self._written or progress.ended:
            # Argo reads the last line, so it never sees an empty file, as it could in a rewrite.
            with open(path, "a", encoding="ascii") as file:
                file.write(line)
            self._written = line


@dataclass(eq=False)
class KubeflowSink:
    """Posts the `trainerStatus` of a TrainJob to `$KUBEFLOW_TRAINER_SERVER_URL`."""

    min_seconds = 5.0

    def __call__(self, progress: Progress) -> None:
        url = os.environ.get(_KUBEFLOW_VARIABLE, "")
        if not is_web_address(url, ("https",)):
            raise SinkError(f"${_KUBEFLOW_VARIABLE} must be an https:// URL")
        body = {"trainerStatus": _status(progress)}
        ca_file = os.environ.get(_CA_FILE_VARIABLE) or None
        call_privately("Kubeflow's status server", post_json, url, body, _current_token(), ca_file)


def _current_token() -> str:
    """Read for each call, because it rotates."""
    try:
        return Path(os.environ.get(_TOKEN_FILE_VARIABLE, "")).read_text("ascii").strip()
    except (OSError, UnicodeError):
        pass  # That error quotes the variable, which by mistake may hold the token itself.
    raise SinkError(f"${_TOKEN_FILE_VARIABLE} must name a readable file that holds the token")


def _status(progress: Progress) -> dict[str, Any]:
    metrics = {
        "state": progress.state,
        "current_step": progress.train_step,
        "total_steps": progress.train_steps,
        "current_epoch": progress.epoch,
        "step_seconds": progress.step_seconds and round(progress.step_seconds, 6),
    }
    known = [
        {"name": name, "value": str(value)} for name, value in metrics.items() if value is not None
    ]
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    status: dict[str, Any] = {"lastUpdatedTime": now, "metrics": known}
    if progress.percent is not None:
        status["progressPercentage"] = int(progress.percent)
    if progress.eta_seconds is not None:
        status["estimatedRemainingSeconds"] = round(min(progress.eta_seconds, _LARGEST_INT32))
    return status
