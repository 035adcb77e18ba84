"""Lines for the job log: through the logger `stepwatch`, and to the console exactly once.

A thread of their own writes them, so a full pipe or a handler on a dead mount holds up no other.
"""

import io
import logging
import os
import select
import sys
import threading
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import partial

from .forks import at_fork, fork_safe
from .formatting import printable
from .secrets import without_credentials
from .worker import Worker

_PATIENCE_SECONDS = 1.0
_PIECE_BYTES = 3_500  # With a handler's own prefix, this fits into any pipe that has room at all.

logger = logging.getLogger("stepwatch")
_already_said: set[Hashable] = set()
_writer = Worker("log")
_in_handlers = fork_safe(threading.RLock())


def debug(message: str) -> None:
    _log(logging.DEBUG, message)


def info(message: str) -> None:
    _log(logging.INFO, message)


def warn(message: str) -> None:
    _log(logging.WARNING, message)


def warn_once(message: str, key: Hashable = None) -> None:
    """Warn, unless this run has already had a warning with that key (by default, that text)."""
    key = message if key is None else key
    if key not in _already_said:
        _already_said.add(key)
        warn(message)


def forget_warnings() -> None:
    _already_said.clear()


def flush_console() -> None:
    """Before `os._exit`, which would lose what the job itself has printed last."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            _writer.call(stream.flush, _PATIENCE_SECONDS)


def _log(level: int, message: str) -> None:
    if not logger.isEnabledFor(level):
        return
    # Waiting a moment keeps our lines in order with the job's own. A handler may also raise.
    with suppress(Exception):
        _writer.call(partial(_write, level, message), _PATIENCE_SECONDS)
    _writer.wait(_PATIENCE_SECONDS / 100)


def _write(level: int, message: str) -> None:
    for piece in _pieces(without_credentials(message)):
        # A handler that blocked would keep its locks, and Python's exit waits for those.
        for stream in (sys.stderr, *map(_console_of, _handlers())):
            with suppress(OSError, ValueError, TypeError):
                select.select([], [stream], [])  # type: ignore[type-var]
        with _in_handlers:
            logger.log(level, "stepwatch: %s", piece)


def _pieces(message: str) -> Iterator[str]:
    piece, *lines = map(printable, message.split("\n"))
    for line in lines:
        if len(f"{piece}{line}".encode()) > _PIECE_BYTES:
            yield piece
            piece = line
        else:
            piece += f"\n{line}"
    yield piece


def _handlers() -> list[logging.Handler]:
    return logger.handlers + (logging.root.handlers if logger.propagate else [])


def _console_of(handler: logging.Handler) -> object:
    inner = getattr(handler, "python_handler", handler)  # absl wraps its stream handler.
    stream = getattr(inner, "stream", None) or getattr(getattr(inner, "console", 0), "file", None)
    consoles = (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
    return stream if any(stream is console for console in consoles) else None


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

    def handle(self, record: logging.LogRecord) -> bool:
        self.emit(record)  # Without the handler's lock, for which Python's exit would wait.
        return True

    def emit(self, record: logging.LogRecord) -> None:
        if any(record.levelno >= each.level and _console_of(each) for each in _handlers()):
            return
        stream = sys.stderr
        text = "\n" * _bar_holds_the_line() + f"{self.format(record)}\n"
        with suppress(OSError, ValueError, AttributeError):
            if type(stream) is io.TextIOWrapper and "write" not in vars(stream):
                with suppress(io.UnsupportedOperation):
                    # Past the stream's buffer, whose lock the job needs too.
                    os.write(stream.fileno(), text.encode(stream.encoding, "backslashreplace"))
                    return
            stream.write(text)
            stream.flush()


def _finish_the_line() -> None:
    """A handler holds its stream's lock while it writes, and a child would inherit that lock."""
    _in_handlers.acquire(timeout=0 if _writer.is_stuck else _PATIENCE_SECONDS)


def _go_on_writing() -> None:
    with suppress(RuntimeError):  # The lock was not to be had.
        _in_handlers.release()


at_fork(before=_finish_the_line, after_in_parent=_go_on_writing)
logger.addHandler(_ConsoleFallback())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
