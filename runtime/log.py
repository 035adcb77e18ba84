"""Lines for the job log: through the logger `stepwatch`, and to the console exactly once."""

import logging
import os
import sys
from collections.abc import Hashable

from ..analysis.words import printable

logger = logging.getLogger("stepwatch")
_already_said: set[Hashable] = set()


def info(message: str) -> None:
    logger.info("stepwatch: %s", _clean(message))


def warn(message: str) -> None:
    logger.warning("stepwatch: %s", _clean(message))


def warn_once(message: str, key: Hashable = None) -> None:
    """Warn, unless this run has already had a warning with that key (by default, that text)."""
    key = message if key is None else key
    if key not in _already_said:
        _already_said.add(key)
        warn(message)


def forget_warnings() -> None:
    _already_said.clear()


def _clean(message: str) -> str:
    return "\n".join(printable(line) for line in message.split("\n"))


def _writes_to_console(handler: logging.Handler) -> bool:
    inner = getattr(handler, "python_handler", handler)  # absl wraps its stream handler.
    stream = getattr(inner, "stream", None) or getattr(getattr(inner, "console", 0), "file", None)
    consoles = (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
    return stream is not None and any(stream is console for console in consoles)


def _bar_holds_the_line() -> bool:
    """Whether a tqdm bar shares stderr. `tqdm.write` takes a lock that a hung thread may hold."""
    try:
        bars = list(sys.modules["tqdm.std"].tqdm._instances)
        return any(
            not bar.disable and os.path.sameopenfile(bar.fp.fileno(), sys.stderr.fileno())
            for bar in bars
        )
    except (KeyError, AttributeError, OSError, RuntimeError, ValueError):
        return False


class _ConsoleFallback(logging.Handler):
    """Prints a record unless the user's own logging is about to. That can change at any time."""

    def emit(self, record: logging.LogRecord) -> None:
        handlers = logger.handlers + (logging.root.handlers if logger.propagate else [])
        if any(record.levelno >= each.level and _writes_to_console(each) for each in handlers):
            return
        try:
            start = "\n" if _bar_holds_the_line() else ""
            sys.stderr.write(f"{start}{self.format(record)}\n")
            sys.stderr.flush()
        except (OSError, ValueError, AttributeError):
            self.handleError(record)


logger.addHandler(_ConsoleFallback())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
