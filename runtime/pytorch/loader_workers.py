"""Which DataLoader worker the training thread waits for."""

from __future__ import annotations

import os
import sys
from itertools import dropwhile
from typing import Any

from ...common.log import warn_once
from ...common.processes import ProcessState, state_of
from ...formats.stall_report import LoaderWorker
from ..stalls.processes import Process
from ..stalls.stacks import Frames, live_frames

_LOADER_FILE = os.path.join("torch", "utils", "data", "dataloader.py")


def awaited_worker(training_thread: int) -> LoaderWorker | None:
    """None unless the thread is fetching from a loader that has workers."""
    for frame in live_frames(training_thread):
        code = frame.f_code
        if code.co_name == "_next_data" and code.co_filename.endswith(_LOADER_FILE):
            iterator = frame.f_locals.get("self")
            return _owner_of_next_batch(iterator) if hasattr(iterator, "_workers") else None
    return None


def worker_stack(rank: Process, worker: LoaderWorker) -> Frames:
    """Without the frames of the process that it was forked from. Empty if it was not forked."""
    stack = rank.forked_childs_stack(worker.pid)
    return tuple(dropwhile(lambda frame: frame.function != "_worker_loop", stack))


def _owner_of_next_batch(iterator: Any) -> LoaderWorker | None:
    try:
        index = iterator._task_info[iterator._rcvd_idx][0]
        process = iterator._workers[index]
    except LookupError:  # The batch has just come.
        return None
    except AttributeError:
        warn_once("this torch does not tell which loader worker has the next batch")
        return None
    state: ProcessState
    if sys.platform == "linux":
        state = state_of(process.pid)
    else:
        state = "alive" if process.is_alive() else "dead"
    return LoaderWorker(index, process.pid, state)
