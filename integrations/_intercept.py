"""Marks for what a framework has no hook for, set on one of its objects for the length of a run."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ..common.log import warn_once


def intercept(undo: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Until `undo` closes, a call of `owner.name(...)` becomes `around(the original, ...)`."""
    if not callable(getattr(owner, name, None)):
        warn_once(
            f"this {type(owner).__name__} has no {name}, "
            "so that time is counted with the phase before it"
        )
        return
    stand_in = vars(owner)[name] = _StandIn(getattr(owner, name), around, name in vars(owner))
    undo.callback(_remove, owner, name, stand_in)


class _StandIn:
    """Compares and pickles as the original."""

    def __init__(self, original: Any, around: Callable[..., Any], was_own: bool) -> None:
        self.__wrapped__ = original
        self.call: Callable[..., Any] = functools.partial(around, original)
        self.was_own = was_own

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        # Lightning's `self.log` raises if its `strategy.reduce` differs from an earlier run's.
        return bool(self.__wrapped__ == getattr(other, "__wrapped__", other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.__wrapped__,)


def _remove(owner: Any, name: str, stand_in: _StandIn) -> None:
    # Two monitors end in the order they began, so the inner stand-in may have to wait its turn.
    stand_in.call = stand_in.__wrapped__
    attributes = vars(owner)
    while isinstance(top := attributes.get(name), _StandIn) and top.call is top.__wrapped__:
        if top.was_own:
            attributes[name] = top.__wrapped__
        else:
            del attributes[name]
