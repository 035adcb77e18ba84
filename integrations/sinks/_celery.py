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
    backend: Secret
    """The class, the URL and the settings of the task's result backend, pickled."""
    task: Any = field(default=None, repr=False)
    request: Any = field(default=None, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """An app pickles its settings, passwords included."""
        return _Task, (self.id, self.backend)


class CelerySink(ClientSink[_Task]):
    """Sets `AsyncResult.state` to "PROGRESS" and `.info` to `Progress.to_dict()`."""

    _module = "celery"
    _nowhere = "CelerySink is not inside a task that a Celery worker runs"

    def _find_target(self) -> _Task | None:
        from celery import current_task

        if not current_task or current_task.request.id is None:
            return None
        task = current_task._get_current_object()
        return _Task(task.request.id, _describe(task.backend), task, task.request)

    def _send(self, target: _Task, progress: Progress) -> None:
        from celery import states

        if self._client is None:  # A spawned rank has no task, and so makes a backend like its own.
            self._client = target.task.backend if target.task else _rebuild(target.backend)
        backend = self._client
        if backend.as_uri() == "disabled://":
            raise SinkError("CelerySink needs the task or its app to have a result backend")
        # A late update must not replace the task's own result. The rpc backend cannot be asked.
        if backend.persistent and backend.get_state(target.id) in states.READY_STATES:
            return
        backend.store_result(target.id, progress.to_dict(), "PROGRESS", request=target.request)


def _describe(backend: Any) -> Secret:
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
