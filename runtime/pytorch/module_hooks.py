"""Hooks around the user's module that stay out of its hook tables, its copies and its pickles.

CUDA graph capture refuses a module with forward hooks, and TorchScript compiles them. So ours go
where `module.compile()` puts its function: torch calls that attribute in place of the module's
own call, and leaves it out of the module's state.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.compiler import is_dynamo_compiling

from .stand_ins import hook, uncompiled

_CALL = "_compiled_call_impl"


def around_forward(
    undo: ExitStack, module: Any, before: Callable[[], object], after: Callable[[], object]
) -> None:
    """Until `undo` closes, call `before` and `after` around this thread's calls of the module."""
    stand_in = vars(module)[_CALL] = _StandIn(module, hook(before), hook(after))
    undo.callback(_remove, vars(module), stand_in)


class _StandIn:
    def __init__(self, module: Any, *hooks: Callable[..., None]) -> None:
        self.replaced = vars(module).get(_CALL)
        self.hooks = hooks
        self._call = self.replaced or module._call_impl
        self._thread = threading.get_ident()

    @uncompiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._call(*args, **kwargs)
        if threading.get_ident() != self._thread:
            return self._call_of_another_thread()(*args, **kwargs)
        hooks = self.hooks
        if hooks:
            hooks[0]()
        output = self._call(*args, **kwargs)
        if hooks:
            hooks[1]()
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        """For a module that copies or pickles itself. This loads as None, without stepwatch."""
        return dict.get, ({}, None)

    def _call_of_another_thread(self) -> Any:
        """DataParallel's replicas share this object, and each must compute with its own weights."""
        frame: Any = sys._getframe(1)
        while isinstance(caller := frame.f_locals.get("self"), _StandIn):
            frame = frame.f_back
        return caller._call_impl if getattr(caller, "_is_replica", False) else self._call


def _remove(attributes: dict[str, Any], stand_in: _StandIn) -> None:
    # Two monitors end in the order they began, so the inner stand-in may have to wait its turn.
    stand_in.hooks = ()
    while isinstance(top := attributes.get(_CALL), _StandIn) and not top.hooks:
        del attributes[_CALL]
        if top.replaced is not None:
            attributes[_CALL] = top.replaced
