"""Marks for what a framework has no hook for, set on one of its objects for the length of a run.

Nothing here asks for the object's `__dict__`: from Python 3.11 on, that slows every later use of
its attributes.
"""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

from ..common.log import warn_once


class Patch(NamedTuple):
    """A framework's method, and the names of the callback's methods that run with it."""

    path: str  # Dotted, from the object that `apply_patches` is given.
    before: str | None = None
    after: str | None = None  # Also after an exception.
    around: str | None = None  # Gets the original, and then the call's arguments.
    instead: str | None = None
    optional: bool = False  # Where the method is missing, no warning says so.


def apply_patches(undo: ExitStack, callback: object, root: Any, patches: Iterable[Patch]) -> bool:
    """Wrap the methods until `undo` closes. Return whether all of them were there."""
    found_all = True
    for patch in patches:
        *parents, name = patch.path.split(".")
        owner = functools.reduce(lambda parent, part: getattr(parent, part, None), parents, root)
        if callable(original := getattr(owner, name, None)):
            wrapper = _PatchedMethod(_wrap(patch, callback, original))
            wrapper.__wrapped__, wrapper.was_own = original, _is_own(owner, name, original)
            object.__setattr__(owner, name, wrapper)
            undo.callback(_remove, owner, name, wrapper)
            continue
        found_all = False
        if not patch.optional:
            missing = f"this {type(root).__name__} has no {patch.path}"
            warn_once(f"{missing}, so that time is counted with the phase before it")
    return found_all


def _is_own(owner: object, name: str, method: Any) -> bool:
    """Whether the object holds this method itself, and does not get it from its class."""
    bind = getattr(getattr(type(owner), name, None), "__get__", None)
    return bind is None or bind(owner, type(owner)) != method


def _wrap(patch: Patch, callback: object, original: Callable[..., Any]) -> Any:
    if patch.instead:
        return getattr(callback, patch.instead)
    if patch.around:
        return functools.partial(getattr(callback, patch.around), original)
    before, after = (name and getattr(callback, name) for name in (patch.before, patch.after))

    def between(*args: Any, **kwargs: Any) -> Any:
        if before:
            before()
        try:
            return original(*args, **kwargs)
        finally:
            if after:
                after()

    return between


class _PatchedMethod(functools.partial[Any]):
    """Pickles as the original. As a partial, it adds no Python call of its own."""

    __wrapped__: Any
    was_own: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.__wrapped__,)


def _remove(owner: object, name: str, wrapper: Any) -> None:
    # Two callbacks may end in the order they began. The inner wrapper then stays until the outer
    # one goes, so it is first made to call only the original.
    wrapper.__setstate__((wrapper.__wrapped__, (), None, vars(wrapper)))
    while isinstance(top := getattr(owner, name, None), _PatchedMethod):
        if top.func is not top.__wrapped__:
            break
        if top.was_own:
            object.__setattr__(owner, name, top.__wrapped__)
        else:
            object.__delattr__(owner, name)
