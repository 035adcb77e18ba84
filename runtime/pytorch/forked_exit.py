"""Lets a forked child exit, in a process that has used torch's profiler.

At exit, Kineto waits for a thread of its own. A child of `os.fork()` has no such thread, and hangs
or aborts. So after Python's own end, the child skips the C exit handlers that it has inherited.
"""

import ctypes
import functools
import sys

from ...common.forks import at_fork


@functools.cache
def protect_forked_children() -> None:
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc is None or not hasattr(libc, "on_exit"):  # Only glibc hands the status on.
        return
    on_exit, at_exit, leave, flush = map(
        libc.__getitem__, ("on_exit", "__cxa_atexit", "_exit", "fflush")
    )

    def in_child() -> None:
        on_exit(leave, None)
        at_exit(flush, None, None)  # The last to be added runs first.

    at_fork(after_in_child=in_child)
