"""Celery: the custom state PROGRESS of the current task, with the Progress as its meta."""

import base64
import pickle
from dataclasses import dataclass, field
from typing import Any

from ...formats.progress import Progress
from ...runtime.progress.sink_errors import SinkError
from ._client import ClientSink
from ._secret import Secret


@dataclass(frozen=True)
class _Task:
    id: str
    described_backend: Secret | None = None
    task: Any = field(default=None, repr=False)
    request: Any = field(default=None, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """An app would pickle its settings, passwords included."""
        return _Task, (self.id, self.described_backend or _describe(self.task.backend))

    def backend(self) -> Any:
        """A spawned rank has no task, and so makes a backend like the task's."""
        return _rebuild(self.described_backend) if self.described_backend else self.task.backend


class CelerySink(ClientSink[_Task]):
    """Sets `AsyncResult.state` to "PROGRESS" and `.info` to `Progress.to_dict()`."""

    _module = "celery"
    _nowhere = "CelerySink is not inside a task that a Celery worker runs"

    def _find_target(self) -> _Task | None:
        from celery import current_task

        if not current_task or current_task.request.id is None:
            return None
        task = current_task._get_current_object()
        return _Task(task.request.id, task=task, request=task.request)

    def _send(self, target: _Task, progress: Progress) -> None:
        from celery import states

        backend = self._client = self._client or target.backend()
        if backend.as_uri() == "disabled://":
            raise SinkError("CelerySink needs the task or its app to have a result backend")
        # A late update must not replace the task's own result. The rpc backend cannot be asked.
        if backend.persistent and backend.get_state(target.id) in states.READY_STATES:
            return
        backend.store_result(target.id, progress.to_dict(), "PROGRESS", request=target.request)


def _describe(backend: Any) -> Secret:
    """Its class, its URL and its settings."""
    from celery.app.defaults import NAMESPACES, flatten

    settings = backend.app.conf
    # A backend's own options are named after it, such as `redis_backend_use_ssl`.
    own = ("result_", "accept_content", type(backend).__module__.rpartition(".")[2])
    changed = {
        name: settings[name]
        for name, option in flatten(NAMESPACES)
        if name.startswith(own) and settings.get(name, option.default) != option.default
    }
    changed["result_serializer"] = backend.serializer
    changed["result_accept_content"] = sorted(backend.accept)
    described = pickle.dumps((type(backend), backend.url, changed))
    return Secret.hide(base64.b64encode(described).decode())


def _rebuild(described: Secret) -> Any:
    from celery import Celery

    kind, url, settings = pickle.loads(base64.b64decode(described.reveal()))
    app = Celery(set_as_current=False)
    app.conf.update(settings)
    return kind(app=app, url=url)
