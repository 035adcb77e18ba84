"""Our code in the path of torch's own calls. It never raises, and torch.compile never sees it."""

from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from ...common.guard import report_fault

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame  # Importing torch._dynamo would take seconds.
_set_compiler = _frames.set_eval_frame
_PYBIND_OBJECT = torch._C.Future.__mro__[-2]


def uncompiled(function: _Function) -> _Function:
    """torch.compile passes over this function's frame, and compiles what it would anyway."""
    if hasattr(_frames, "skip_code"):  # Up to torch 2.6.
        _frames.skip_code(function.__code__)
    else:
        actions = _frames._FrameAction
        strategy = _frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
        _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def hook(action: Callable[..., object]) -> Callable[..., None]:
    """`action`, made safe for torch to call. While torch.compile traces, it does nothing."""

    @uncompiled
    def safe_hook(*arguments: Any) -> None:
        if is_dynamo_compiling():
            return
        compiler = _set_compiler(None)
        try:
            action(*arguments)
        except Exception as error:  # noqa: BLE001
            report_fault("a hook on the model", error)
        _set_compiler(compiler)

    return safe_hook


def around_calls(
    undo: ExitStack, owner: Any, name: str, begins: Callable[..., Any], ends: Callable[[], object]
) -> None:
    """Until `undo` closes, `begins` gets the arguments of each call of a function or method.

    If it returns something true, `ends` follows the call, also after an exception.
    """
    layer, what = Layer(owner, name), f"timing {name}"

    @uncompiled
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        original = layer.original
        if is_dynamo_compiling() or layer.is_idle:
            return original(*args, **kwargs)
        compiler = _set_compiler(None)
        try:
            has_begun = begins(*args, **kwargs)
        except Exception as error:  # noqa: BLE001
            has_begun = False
            report_fault(what, error)
        finally:
            _set_compiler(compiler)
        if not has_begun:
            return original(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        finally:
            compiler = _set_compiler(None)
            try:
                ends()
            except Exception as error:  # noqa: BLE001
                report_fault(what, error)
            finally:
                _set_compiler(compiler)

    layer.install(undo, stand_in)


class Layer:
    """A stand-in's place in the chain of wrappers around one function."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self.original, self.installed_id, self.is_idle = vars(owner)[name], 0, False

    def install(self, undo: ExitStack, stand_in: Any) -> None:
        """The stand-in calls `original`, and does nothing else once the layer `is_idle`."""
        owner = self._owner
        if isinstance(owner, type) and issubclass(owner, _PYBIND_OBJECT):
            stand_in = _OfExactClass(owner, self, stand_in)
        vars(stand_in)["stepwatch_layer"], self.installed_id = self, id(stand_in)
        setattr(owner, self._name, stand_in)
        undo.callback(_remove, self, owner, self._name)


class _OfExactClass:
    """A method that subclasses do not inherit.

    pybind11 would take it for a subclass's override of the C++ method, and call it without end.
    """

    def __init__(self, owner: type, layer: Layer, stand_in: Callable[..., Any]) -> None:
        self._owner, self._layer, self._stand_in = owner, layer, stand_in

    @uncompiled
    def __get__(self, instance: object, kind: type | None = None) -> Any:
        if type(instance) is self._owner:
            return MethodType(self._stand_in, instance)
        return self._layer.original.__get__(instance, kind)

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._stand_in(*args, **kwargs)


def _remove(layer: Layer, owner: Any, name: str) -> None:
    """Runs on several threads end in any order. Under a wrapper of another's, it stays, idle."""
    layer.is_idle = True
    top = vars(owner)[name]
    if (each := _past_the_idle(top)) is not top:
        setattr(owner, name, each)
    while above := _layer_of(each):
        each = above.original = _past_the_idle(above.original)


def _past_the_idle(function: Any) -> Any:
    while (layer := _layer_of(function)) and layer.is_idle:
        function = layer.original
    return function


def _layer_of(function: Any) -> Layer | None:
    """`functools.wraps` copies the attribute to a wrapper that is not ours."""
    layer: Layer | None = getattr(function, "stepwatch_layer", None)
    return layer if layer and layer.installed_id == id(function) else None
