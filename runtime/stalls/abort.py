"""Ending the job. Only os._exit does: a rank blocked in a collective survives SIGTERM."""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Sequence

from ...common.guard import shielded
from ...common.log import flush_console
from .processes import Process

ABORT_STATUS = 86
LONGEST_ABORT_SECONDS = 40.0
_HEAD_START_SECONDS = 1.0


def end_job(rank: int, last_words: Callable[[], None], unresponsive: Sequence[Process]) -> None:
    """End this rank, and kill the `unresponsive` ones that are on this machine.

    Rank 0 goes first, since its status is the job's under Lightning's own launcher.
    """
    backstop = threading.Timer(LONGEST_ABORT_SECONDS, os._exit, [ABORT_STATUS])
    backstop.daemon = True
    backstop.start()
    with shielded("ending the job in good order"):
        last_words()
        flush_console()
        if rank != 0:
            time.sleep(_HEAD_START_SECONDS * (3 if unresponsive else 1))
    for process in unresponsive:
        process.kill()
    for child in multiprocessing.active_children():  # A hung loader worker would stay.
        child.kill()
    os._exit(ABORT_STATUS)
