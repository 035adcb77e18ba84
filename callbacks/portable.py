"""Pickling and copying for callbacks that hold live threads and the user's own functions."""

import copy
import io
import pickle
import sys
from multiprocessing.connection import Connection
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import SynchronizedBase
from multiprocessing.synchronize import SemLock
from types import FunctionType
from typing import Any, ClassVar, TypeVar

import dill

from ..common.log import warn_once

_P = TypeVar("_P", bound="Portable")


class Portable:
    """Makes a callback safe to pickle and copy at any moment.

    Each class names its own attributes: those in `_live` belong to one run, and a copy has the
    class's values for them. Those in `_user_callables` hold a function of the user's, or a tuple
    of them. A copy shares such functions. A pickle carries them, or leaves one out with a warning.
    """

    _live: ClassVar[tuple[str, ...]] = ()
    _user_callables: ClassVar[tuple[str, ...]] = ()

    def _forget_run(self) -> None:
        for kind in type(self).__mro__:
            for name in vars(kind).get("_live", ()):
                vars(self).pop(name, None)

    def __copy__(self: _P) -> _P:
        twin = type(self).__new__(type(self))
        # Lightning attaches `log` and `log_dict`, and Keras `_model`. Each leads to the model.
        state = vars(self).copy()
        vars(twin).update({k: v for k, v in state.items() if k not in ("log", "log_dict")})
        if "_model" in state:
            vars(twin)["_model"] = None
        twin._forget_run()
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self.__copy__())
        for name in self._user_callables:
            value = state[name]
            if isinstance(value, tuple):
                state[name] = tuple(_pack(name, item) for item in value)
            elif callable(value):
                state[name] = _pack(name, value)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for name in self._user_callables:
            if isinstance(state[name], tuple):
                vars(self)[name] = tuple(item for item in state[name] if item is not None)

    def __deepcopy__(self: _P, memo: dict[int, Any]) -> _P:
        twin = memo[id(self)] = self.__copy__()
        for name in vars(twin).keys() - self._user_callables:
            vars(twin)[name] = copy.deepcopy(vars(twin)[name], memo)
        return twin


class _Packed:
    """Stands in a pickle for a function that only dill can write, and loads as that function."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._arguments


def _pack(name: str, function: Any) -> Any:
    # A user's object can raise anything from its __reduce__, hence the broad catches.
    try:
        _Trial(io.BytesIO()).dump(function)
    except Exception:  # noqa: BLE001
        buffer = io.BytesIO()
        pickler = _ByValue(buffer)
        try:
            pickler.dump(function)
        except Exception as error:  # noqa: BLE001
            _warn_dropped(name, "pickled", error)
            return None
        return _Packed(name, buffer.getvalue(), pickler.shared)
    # Left to the caller's pickler, a bound method stays bound to the copy of its own object.
    return function


def _unpack(name: str, payload: bytes, shared: list[Any]) -> Any:
    loader = dill.Unpickler(io.BytesIO(payload))
    loader.persistent_load = shared.__getitem__
    try:
        return loader.load()
    except Exception as error:  # noqa: BLE001
        _warn_dropped(name, "loaded", error)
        return None


def _warn_dropped(name: str, how: str, error: Exception) -> None:
    warn_once(f"{name} cannot be {how} ({type(error).__name__}: {error}); the copy runs without it")


def _is_shared(value: object) -> bool:
    """Tell whether only the caller's pickler may write `value`. Raises where none can."""
    if isinstance(value, SynchronizedBase):
        return _is_shared(value.get_lock())
    if isinstance(value, SemLock):
        value.__getstate__()  # Raises unless the process being started can inherit it.
        return True
    if isinstance(value, Connection):
        if get_spawning_popen() is None:
            raise pickle.PicklingError("a pipe can only be handed to a process as it starts")
        return True
    return isinstance(value, Portable)


class _Trial(pickle.Pickler):
    """Finds out whether plain pickle can write a value, without handing over any descriptor."""

    def persistent_id(self, value: object) -> int | None:
        # One defined under `if __name__ == "__main__"` has no name in a spawned process.
        if isinstance(value, FunctionType) and value.__module__ == "__main__":
            raise pickle.PicklingError("a script's function goes by value")
        return 0 if _is_shared(value) else None


class _ByValue(dill.Pickler):  # type: ignore[misc]
    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer, recurse=True)
        self.shared: list[object] = []

    def persistent_id(self, value: object) -> int | None:
        is_file = isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO)
        if is_file and value not in (sys.__stdout__, sys.__stderr__):
            # dill would open it again on loading, and so empty it.
            raise pickle.PicklingError("it holds an open file")
        if not _is_shared(value):
            return None
        self.shared.append(value)
        return len(self.shared) - 1
