"""What the sinks that go through an orchestrator's client library have in common."""

import importlib
import importlib.util
import sys
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

from ...formats.progress import Progress
from ...runtime.progress.sink_errors import SinkError, call_privately

_Target = TypeVar("_Target")


def require_client(module: str, extra: str) -> None:
    if module not in sys.modules and importlib.util.find_spec(module) is None:
        raise ImportError(f"this sink needs {module}: pip install 'stepwatch[{extra}]'")


class ClientSink(ABC, Generic[_Target]):
    """Reports to the flow, task or run that the training code is in.

    Clients tell that only to the thread that entered it. So it is looked up at construction, on
    pickling (a spawned rank is in none) and at each run's start, and the last one found counts.
    """

    needs_its_process = True  # So the helper process does not call it after a kill.

    _module: ClassVar[str]
    _nowhere: ClassVar[str]
    _target: _Target | None = None
    _client: Any = None

    def __init__(self) -> None:
        require_client(self._module, self._module)
        self._target = self._newest_target()

    def open(self) -> None:
        # Imported here: an import on the delivery thread could race with a fork of loader workers.
        importlib.import_module(self._module)
        self._target, self._client = self._newest_target(), None

    def __call__(self, progress: Progress) -> None:
        if (target := self._target) is None:
            raise SinkError(self._nowhere)
        call_privately(self._module, self._send, target, progress)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_target": self._newest_target(), "_client": None}

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _newest_target(self) -> _Target | None:
        found = self._find_target() if self._module in sys.modules else None
        return found or self._target

    @abstractmethod
    def _find_target(self) -> _Target | None: ...

    @abstractmethod
    def _send(self, target: _Target, progress: Progress) -> None: ...
