"""Ending the job. Only os._exit does: a rank blocked in a collective survives SIGTERM."""

from __future__ import annotations

import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Sequence

from ...common.guard import shielded
from ...common.log import flush_console
from .exchange import Exchange
from .processes import Process

ABORT_STATUS = 86
LONGEST_ABORT_SECONDS = 25.0

_LAST_WORDS_SECONDS = 8.0
_HEAD_START_SECONDS = 1.0


def end_job(
    rank: int, last_words: Callable[[], None], exchange: Exchange | None, deaf: Sequence[Process]
) -> None:
    """End this rank together with the others, and kill the `deaf` ones that are on this machine.

    A launcher kills every rank once one has exited, so none goes before all have had their say.
    Rank 0 goes first, since its status is the job's under Lightning's own launcher.
    """
    backstop = threading.Timer(LONGEST_ABORT_SECONDS, os._exit, [ABORT_STATUS])
    backstop.daemon = True
    backstop.start()
    with shielded("ending the job in good order"):
        speaker = threading.Thread(target=last_words, name="stepwatch-abort", daemon=True)
        speaker.start()
        speaker.join(_LAST_WORDS_SECONDS)
        if exchange:
            exchange.prepare_to_exit()
            exchange.all_ready_to_exit.wait(_LAST_WORDS_SECONDS)
            exchange.close()
        flush_console()
        if rank != 0:
            time.sleep(_HEAD_START_SECONDS * (3 if deaf else 1))
        for process in deaf:
            process.kill()
        for child in multiprocessing.active_children():  # A hung loader worker would stay.
            child.kill()
    os._exit(ABORT_STATUS)
