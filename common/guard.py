"""The one place where a fault of ours is kept from the job, at the cost of one warning."""

import functools
import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from .log import debug, logger, warn_once

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def report_fault(what: str, error: Exception) -> None:
    """Warn once that `what` failed. A hook too hot for a wrapper calls this from its own `try`."""
    cause = f"{type(error).__name__}: {error}"
    warn_once(f"{what} failed ({cause}); training goes on", key=("fault", what))
    if logger.isEnabledFor(logging.DEBUG):  # Formatting a traceback reads source files.
        debug("".join(traceback.format_exception(error)).rstrip())


@contextmanager
def shielded(what: str) -> Iterator[None]:
    """Run a block whose failure must not reach the job. `what` reads as '<what> failed'."""
    try:
        yield
    except Exception as error:  # noqa: BLE001
        report_fault(what, error)


def guarded(hook: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result | None]:
    """Make a hook return None instead of raising."""

    @functools.wraps(hook)
    def guarded_hook(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result | None:
        try:
            return hook(*args, **kwargs)
        except Exception as error:  # noqa: BLE001
            report_fault(hook.__qualname__, error)
            return None

    return guarded_hook
