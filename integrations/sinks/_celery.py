"""Celery: the custom state PROGRESS of the current task, with the Progress as its meta."""

from dataclasses import dataclass, field
from typing import Any

from ...formats.progress import Progress
from ...runtime.progress.sink_errors import SinkError
from ._client import ClientSink
from ._secret import Secret


@dataclass(frozen=True)
class _Task:
    id: str
    backend_url: Secret | None
    serializer: str
    app: Any = field(default=None, repr=False)
    request: Any = field(default=None, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """An app pickles its settings, passwords included."""
        return _Task, (self.id, self.backend_url, self.serializer)


class CelerySink(ClientSink[_Task]):
    """Sets `AsyncResult.state` to "PROGRESS" and `.info` to `Progress.to_dict()`."""

    _module = "celery"
    _nowhere = "CelerySink is not inside a task that a Celery worker runs"

    def _find_target(self) -> _Task | None:
        from celery import current_task as task

        if not task or task.request.id is None:
            return None
        settings = task.app.conf
        url = settings.result_backend
        hidden = Secret.hide(url) if url and isinstance(url, str) else None
        return _Task(task.request.id, hidden, settings.result_serializer, task.app, task.request)

    def _send(self, target: _Task, progress: Progress) -> None:
        from celery import Celery, states

        app = self._client or target.app
        if app is None:  # A spawned rank has none.
            url, serializer = target.backend_url, target.serializer
            app = self._client = Celery(backend=url and url.reveal(), set_as_current=False)
            app.conf.update(result_serializer=serializer, result_accept_content=[serializer])
        backend = app.backend
        if target.backend_url is None and backend.as_uri() == "disabled://":
            raise SinkError("CelerySink needs the app to have a result backend")
        # A late update must not replace the task's own result. The rpc backend cannot be asked.
        if backend.persistent and backend.get_state(target.id) in states.READY_STATES:
            return
        backend.store_result(target.id, progress.to_dict(), "PROGRESS", request=target.request)
