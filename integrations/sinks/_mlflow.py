"""MLflow: progress as metrics of a run, and its state and newest alert as tags."""

import os
import time
from typing import NamedTuple

from ...formats.progress import Progress
from ._client import ClientSink
from ._secret import Secret, hide_argument

_LONGEST_TAG = 5000


class _MLflowRun(NamedTuple):
    id: str
    tracking_uri: Secret


class MLflowSink(ClientSink[_MLflowRun]):
    """Logs to the run `run_id`: by default the active one, or else `$MLFLOW_RUN_ID`."""

    min_seconds = 10.0
    platform = "mlflow"
    """The framework's own MLflow logger counts other steps, so it is given none of these keys."""
    _module = "mlflow"
    _nowhere = "MLflowSink has no run: pass run_id, or train inside mlflow.start_run()"

    def __init__(self, run_id: str | None = None, *, tracking_uri: str | None = None) -> None:
        if run_id is not None and not (isinstance(run_id, str) and run_id):
            raise ValueError(f"run_id must be the id of an MLflow run or None, not {run_id!r}")
        self._run_id = run_id
        self._tracking_uri = hide_argument("tracking_uri", tracking_uri)
        super().__init__()

    def _find_target(self) -> _MLflowRun | None:
        import mlflow

        active = mlflow.active_run()
        run_id = self._run_id or (active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID"))
        if not run_id:
            return None
        if self._target and self._target.id == run_id:
            return self._target  # A spawned rank may not know the parent's tracking URI.
        return _MLflowRun(run_id, self._tracking_uri or Secret.hide(mlflow.get_tracking_uri()))

    def _send(self, target: _MLflowRun, progress: Progress) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Metric, RunTag

        figures = {
            "percent": progress.percent,
            "eta_seconds": progress.eta_seconds,
            "step_seconds": progress.step_seconds,
            "samples_per_second": progress.samples_per_second,
            "tokens_per_second": progress.tokens_per_second,
            "goodput": progress.goodput.share if progress.goodput else None,
            "stalled": float(progress.state == "stalled"),
            **{f"{name}_seconds": value for name, value in progress.phase_seconds.items()},
        }
        tags = {"state": str(progress.state), "run_id": progress.run_id}
        if progress.alerts:
            tags["alert"] = progress.alerts[-1].message[:_LONGEST_TAG]
        # MLflow shows the value of the highest step, which a later stage would not reach.
        prefix = "stepwatch" if progress.stage == "fit" else f"stepwatch/{progress.stage}"
        now = int(time.time() * 1000)
        if self._client is None:
            self._client = MlflowClient(target.tracking_uri.reveal())
        self._client.log_batch(
            target.id,
            metrics=[
                Metric(f"{prefix}/{name}", value, now, progress.train_step)
                for name, value in figures.items()
                if value is not None
            ],
            tags=[RunTag(f"stepwatch.{name}", value) for name, value in tags.items()],
            synchronous=True,
        )
