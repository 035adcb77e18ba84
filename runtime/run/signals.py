"""Hears the signals that end a job, and leaves the job's reaction to them as it is.

Python writes each signal that has a handler to a wakeup socket, also while the main thread is
blocked in a collective. So the job's own handlers are only listened to. Where SIGTERM has none,
ours lets the runs say their last words, and then has the process die of it as it would have.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ...common.forks import at_fork
from ...common.guard import shielded
from ...common.processes import handler_in_c
from ...common.worker import Worker
from .helper import Helper
from .sigterm_backstop import LAST_WORDS_SECONDS

# A run that ends this soon after one of these was ended by it. A job may work on through most of
# a pre-emption's notice, while the other signals are also sent for harmless reasons.
_REACTION_SECONDS = {"SIGTERM": 900.0, "SIGINT": 60.0, "SIGHUP": 60.0, "SIGUSR1": 60.0}
_REACTION_SECONDS["SIGUSR2"] = _REACTION_SECONDS["SIGUSR1"]

_set_wakeup_fd = signal.set_wakeup_fd
_set_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class _DefaultAction(int):
    """Equal to SIG_DFL, so that code which asks for the handler, or chains it, finds none."""

    def __call__(self, number: int, frame: object) -> None:
        _die()


_HANDLER = _DefaultAction(signal.SIG_DFL)
_watches: list["SignalWatch"] = []
_sockets: list[socket.socket] = []  # Never closed: Python may still write to the descriptor.
_installed_in_c: int | None = None
_is_dying = _is_lent = False
_speaker = Worker("signal")
_forking = threading.local()


class SignalWatch:
    """Make it on the training thread. Python lets only the main thread hear signals."""

    def __init__(self, helper: Helper, last_words: Callable[[], object]) -> None:
        self.helper, self.last_words = helper, last_words
        self.heard: dict[str, float] = {}
        self.closing_thread: int | None = None
        """It is concluding the run anyway, so a SIGTERM lets it go on as far as `close`."""
        self._told: tuple[bool, bool, bool] | None = None
        _read_signals()  # Those from before this run say nothing about it.
        if _watches or (os.name == "posix" and _is_main_thread() and _take_wakeup_socket()):
            _watches.append(self)
            self.handle_sigterm()

    @property
    def signal(self) -> str | None:
        """The name of the signal that a run which ends now is reacting to."""
        now, heard = time.monotonic(), self.heard
        recent = (name for name, seconds in _REACTION_SECONDS.items() if name in heard)
        return next((name for name in recent if now - heard[name] < _REACTION_SECONDS[name]), None)

    def check(self) -> None:
        """From any thread. After a SIGTERM with no handler, it returns only to a closing one."""
        if self in _watches:
            if "SIGTERM" in _read_signals() and _is_installed():
                _die()
            self._tell_helper()

    def close(self) -> None:
        if self not in _watches:
            return
        self.check()
        if _is_dying:
            _say_last_words()
            _end_the_process()
        _watches.remove(self)
        if not _watches:
            _uninstall()
            self.helper.tell("sigterm", is_fatal=False, was_heard=False)

    def handle_sigterm(self) -> None:
        # Only the helper can end a process whose threads all wait for the GIL.
        is_free = _is_main_thread() and handler_in_c(signal.SIGTERM) is None
        if self._tell_helper() and is_free and not _is_lent:
            _install()
            self._tell_helper()

    def _tell_helper(self) -> bool:
        news = _is_installed(), self.signal == "SIGTERM", _is_lent
        wakeups = () if _is_lent else (_sockets[0].fileno(),)
        if news != self._told and self.helper.tell(
            "sigterm", *wakeups, is_fatal=news[0], was_heard=news[1]
        ):
            self._told = news
        return news == self._told


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _take_wakeup_socket() -> bool:
    """An event loop that handles signals has set its own, and keeps it."""
    global _is_lent
    if not _sockets:
        _sockets.extend(socket.socketpair())
        for end in _sockets:
            end.setblocking(False)
    ours, _is_lent = _sockets[1].fileno(), False
    if (earlier := _set_wakeup_fd(ours, warn_on_full_buffer=False)) not in (-1, ours):
        _set_wakeup_fd(earlier)
        return False
    if signal.set_wakeup_fd is _set_wakeup_fd:
        signal.set_wakeup_fd = _lend_wakeup_socket
    return True


def _lend_wakeup_socket(descriptor: int, /, **options: Any) -> int:
    """Stands in for `set_wakeup_fd`. While an event loop has the socket's place, a blocked rank
    would not hear SIGTERM, so for that time it dies of it at once."""
    global _is_lent
    earlier = _set_wakeup_fd(descriptor, **options)
    with shielded("listening for signals"):
        _is_lent = not (descriptor == -1 and _watches and _take_wakeup_socket())
        if _is_lent and _is_installed():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for watch in _watches:
            watch.handle_sigterm()
    return -1 if _sockets and earlier == _sockets[1].fileno() else earlier


def _read_signals() -> set[str]:
    numbers = b""
    with suppress(BlockingIOError):
        numbers = _sockets[0].recv(1 << 16) if _sockets else b""
    names = {name for name in _REACTION_SECONDS if numbers and getattr(signal, name) in numbers}
    for watch in _watches:
        watch.heard = watch.heard | dict.fromkeys(names, time.monotonic())
    return names


def _install() -> None:
    global _installed_in_c
    _signal.signal(signal.SIGTERM, _HANDLER)  # The public function would make a plain 0 of it.
    _installed_in_c = handler_in_c(signal.SIGTERM)


def _is_installed() -> bool:
    """A library such as JAX replaces the handler in C, where Python does not see it."""
    is_ours = _signal.getsignal(signal.SIGTERM) is _HANDLER
    return is_ours and handler_in_c(signal.SIGTERM) == _installed_in_c


def _uninstall() -> None:
    if signal.set_wakeup_fd is _lend_wakeup_socket:
        signal.set_wakeup_fd = _set_wakeup_fd
    if not _is_main_thread():
        if _is_installed():
            _set_c_handler(signal.SIGTERM, None)
        return
    if _is_installed():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if (earlier := _set_wakeup_fd(-1)) != _sockets[1].fileno():
        _set_wakeup_fd(earlier)


def _die() -> None:
    global _is_dying
    _is_dying = True
    for watch in _watches:
        watch.heard = watch.heard | {"SIGTERM": time.monotonic()}
    if any(watch.closing_thread == threading.get_ident() for watch in _watches):
        Worker("signal").submit(_die)  # In case it takes too long.
        return
    try:
        # On a thread of their own, since the handler may have interrupted code that holds a lock.
        _speaker.call(_say_last_words, LAST_WORDS_SECONDS)
    finally:
        _end_the_process()


def _say_last_words() -> None:
    for watch in _watches[::-1]:
        with shielded("ending the run"):
            watch.last_words()


def _end_the_process() -> None:
    for watch in _watches:
        watch.helper.tell("end")
    _set_c_handler(signal.SIGTERM, None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.raise_signal(signal.SIGTERM)


def _hold_sigterm() -> None:
    """A child that is terminated at once must not write that into its parent's socket."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) if _watches else None


def _release_sigterm() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _leave_the_child_alone() -> None:
    if _sockets:
        _watches.clear()
        _uninstall()
        _sockets.clear()
    _release_sigterm()


at_fork(before=_hold_sigterm, after_in_parent=_release_sigterm)
at_fork(after_in_child=_leave_the_child_alone)
