"""Hooks on the user's module that its copies, its pickles and TorchScript never get."""

import functools
import logging
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from copy import copy
from typing import Any

from .guard import report_fault

# Python and torch look these up on the instance, so no class is patched.
_STATE, _BEFORE_SCRIPTING = "__getstate__", "__prepare_scriptable__"

# Taken off for TorchScript: the module's table of hooks, the key and the hook.
_set_aside: list[tuple["OrderedDict[int, Any]", int, "Hook"]] = []


class Hook:
    """Never raises, and is nothing to torch.compile."""

    def __init__(self, action: Callable[..., object]) -> None:
        import torch

        self._action = action
        self._is_compiling = torch.compiler.is_compiling

    def __call__(self, *arguments: Any) -> None:
        if self._is_compiling():
            return
        try:
            if _set_aside:
                _put_back()
            self._action(*arguments)
        except Exception as error:  # noqa: BLE001
            report_fault("a hook on the model", error)

    # These two serve a module that copies or pickles itself without `__getstate__`.

    def __deepcopy__(self, memo: object) -> "Hook":
        return Hook(_ignore)

    def __reduce__(self) -> tuple[Any, ...]:
        # It must load without stepwatch. Logging at level 0 takes anything and is mute.
        return functools.partial, (logging.getLogger("stepwatch").log, logging.NOTSET)


def before_forward(undo: ExitStack, module: Any, action: Callable[..., object]) -> None:
    _conceal(undo, module)
    undo.enter_context(module.register_forward_pre_hook(Hook(action), prepend=True))
    undo.callback(_put_back)


def after_forward(undo: ExitStack, module: Any, action: Callable[..., object]) -> None:
    _conceal(undo, module)
    undo.enter_context(module.register_forward_hook(Hook(action)))
    undo.callback(_put_back)


def _ignore(*_: object) -> None:
    pass


def _conceal(undo: ExitStack, module: Any) -> None:
    if not hasattr(type(module), "__deepcopy__"):  # Such a method would copy these as well.
        vars(module).setdefault(_STATE, functools.partial(_state_without_hooks, module))
        vars(module).setdefault(_BEFORE_SCRIPTING, functools.partial(_ready_to_script, module))
        undo.callback(_reveal, module)


def _reveal(module: Any) -> None:
    if not any(map(_our_keys, vars(module).values())):  # A second monitor may still have some.
        _drop_stand_ins(vars(module))


def _drop_stand_ins(attributes: dict[str, Any]) -> None:
    for name, ours in ((_STATE, _state_without_hooks), (_BEFORE_SCRIPTING, _ready_to_script)):
        if getattr(attributes.get(name), "func", None) is ours:
            del attributes[name]


def _our_keys(table: object) -> list[int]:
    if not isinstance(table, OrderedDict):
        return []
    return [key for key, hook in table.items() if isinstance(hook, Hook)]


def _state_without_hooks(module: Any) -> Any:
    state = getattr(type(module), _STATE)(module)
    if not isinstance(state, dict):
        return state
    state = dict(state)
    _drop_stand_ins(state)
    for name, table in state.items():
        if keys := _our_keys(table):
            state[name] = without = copy(table)
            for key in keys:
                del without[key]
    return state


def _ready_to_script(module: Any) -> Any:
    """TorchScript would compile the hooks. The next of ours to run puts them back."""
    for table in vars(module).values():
        _set_aside.extend((table, key, table.pop(key)) for key in _our_keys(table))
    own = getattr(type(module), _BEFORE_SCRIPTING, None)
    return own(module) if own else module


def _put_back() -> None:
    while _set_aside:
        table, key, hook = _set_aside.pop()
        table[key] = hook
