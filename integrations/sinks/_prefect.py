"""Prefect: a progress bar among the artifacts of the current flow or task run."""

import re
from typing import Any, NamedTuple
from uuid import UUID

from ...common.formatting import duration
from ...formats.progress import Progress
from ...runtime.progress.http_post import TIMEOUT_SECONDS
from ._client import ClientSink
from ._secret import Secret

_OLDEST = (3, 1, 11)  # The first whose blocking client can update an artifact.


class _PrefectRun(NamedTuple):
    api_url: Secret
    flow_run_id: UUID | None
    task_run_id: UUID | None


class PrefectSink(ClientSink[_PrefectRun]):
    """One progress artifact for each run of the monitor. Use it inside a flow or a task."""

    min_seconds = 5.0
    _module = "prefect"
    _nowhere = "PrefectSink is not inside a Prefect flow or task"
    _artifact_id: UUID | None = None

    def open(self) -> None:
        super().open()
        self._artifact_id = None

    def _find_target(self) -> _PrefectRun | None:
        _check_version()
        from prefect.context import FlowRunContext, TaskRunContext

        if task := TaskRunContext.get():
            api_url = Secret.hide(str(task.client.api_url))
            return _PrefectRun(api_url, task.task_run.flow_run_id, task.task_run.id)
        if (flow := FlowRunContext.get()) and flow.flow_run:
            return _PrefectRun(Secret.hide(str(flow.client.api_url)), flow.flow_run.id, None)
        return None

    def _send(self, target: _PrefectRun, progress: Progress) -> None:
        from prefect import get_client, settings
        from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate

        # Prefect's own retries take a minute, and would deliver a state that old.
        changes: dict[Any, Any] = {
            settings.PREFECT_API_URL: target.api_url.reveal(),
            settings.PREFECT_CLIENT_MAX_RETRIES: 0,
        }
        percent, description = progress.percent or 0.0, _describe(progress)
        with settings.temporary_settings(changes):
            if self._client is None:
                self._client = get_client({"timeout": TIMEOUT_SECONDS}, sync_client=True)
            if self._artifact_id is None:
                artifact = ArtifactCreate(
                    type="progress",
                    data=percent,
                    description=description,
                    flow_run_id=target.flow_run_id,
                    task_run_id=target.task_run_id,
                )
                self._artifact_id = self._client.create_artifact(artifact).id
            else:
                update = ArtifactUpdate(data=percent, description=description)
                self._client.update_artifact(self._artifact_id, update)
        if progress.ended:
            client, self._client = self._client, None
            client.__exit__(None, None, None)  # It has no other way to be closed.


def _check_version() -> None:
    from prefect import __version__ as found

    if tuple(map(int, re.findall(r"\d+", found)[:3])) < _OLDEST:
        needed = ".".join(map(str, _OLDEST))
        raise ImportError(f"PrefectSink needs prefect {needed} or later, not {found}")


def _describe(progress: Progress) -> str:
    total = "" if progress.steps is None else f"/{progress.steps}"
    text = f"{progress.stage} {progress.state}, batch {progress.step}{total}"
    if progress.eta_seconds is None or progress.ended:
        return text
    return f"{text}, ETA {duration(progress.eta_seconds)}"
