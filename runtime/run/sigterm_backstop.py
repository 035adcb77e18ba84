"""In the helper process: ends a rank that SIGTERM would have ended, had we not handled it."""

import os
import signal
import socket
import time
from contextlib import suppress

LAST_WORDS_SECONDS = 2.0


class SigtermBackstop:
    """While a call holds the GIL no handler runs, and the signal stays in the wakeup socket."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._wakeups: socket.socket | None = None
        self._is_fatal = self._was_heard = False
        self._unread_since: float | None = None

    @property
    def is_listening(self) -> bool:
        return self._wakeups is not None

    @property
    def was_sent(self) -> bool:
        """Whether the rank has had a SIGTERM, so that its death is an interruption."""
        return self._was_heard or self._is_unread()

    def hear(self, descriptors: list[int], is_fatal: bool, was_heard: bool) -> None:
        if self._wakeups:
            self._wakeups.close()
        self._wakeups = socket.socket(fileno=os.dup(descriptors[0])) if descriptors else None
        self._is_fatal, self._was_heard = is_fatal, was_heard

    def tick(self) -> None:
        """Call several times a second while the rank is silent."""
        if not (self._is_fatal and self._is_unread()):
            self._unread_since = None
        elif self._unread_since is None:
            self._unread_since = time.monotonic()
        elif time.monotonic() - self._unread_since > LAST_WORDS_SECONDS + 0.5:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def _is_unread(self) -> bool:
        with suppress(OSError):
            flags = socket.MSG_PEEK | socket.MSG_DONTWAIT
            return signal.SIGTERM in (self._wakeups.recv(1 << 16, flags) if self._wakeups else b"")
        return False
