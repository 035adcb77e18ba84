"""Kubeflow Trainer: the `trainerStatus` of a TrainJob."""

import os
import time
from pathlib import Path
from typing import Any

from ...formats.progress import Progress
from ._errors import SinkError
from ._http import is_web_address, post_json

URL_VARIABLE = "KUBEFLOW_TRAINER_SERVER_URL"
_CA_FILE_VARIABLE = "KUBEFLOW_TRAINER_SERVER_CA_CERT"
_TOKEN_FILE_VARIABLE = "KUBEFLOW_TRAINER_SERVER_TOKEN"
_LARGEST_INT32 = 2**31 - 1


class KubeflowSink:
    """Posts to `$KUBEFLOW_TRAINER_SERVER_URL`. Every monitor adds one where that is set."""

    min_seconds = 5.0

    def __call__(self, progress: Progress) -> None:
        url = os.environ.get(URL_VARIABLE, "")
        if not is_web_address(url, ("https",)):
            raise SinkError(f"${URL_VARIABLE} must be an https:// URL")
        body = {"trainerStatus": _status(progress)}
        ca_file = os.environ.get(_CA_FILE_VARIABLE) or None
        post_json("Kubeflow's status server", url, body, _current_token(), ca_file)

    def __repr__(self) -> str:
        return "KubeflowSink()"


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
    status: dict[str, Any] = {
        "lastUpdatedTime": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "metrics": [
            {"name": name, "value": str(value)}
            for name, value in metrics.items()
            if value is not None
        ],
    }
    if progress.percent is not None:
        status["progressPercentage"] = int(progress.percent)
    if progress.eta_seconds is not None:
        status["estimatedRemainingSeconds"] = round(min(progress.eta_seconds, _LARGEST_INT32))
    return status
