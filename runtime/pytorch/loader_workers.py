"""Which DataLoader worker the training thread waits for."""

import os
from types import FrameType
from typing import Any

from ...common.log import warn_once
from ...common.processes import state_of
from ...formats.stall_report import LoaderWorker

_LOADER_FILE = os.path.join("torch", "utils", "data", "dataloader.py")


def awaited_worker(frames: list[FrameType]) -> LoaderWorker | None:
    """None unless these frames are fetching from a loader that has workers."""
    for frame in frames:
        code = frame.f_code
        if code.co_name == "_next_data" and code.co_filename.endswith(_LOADER_FILE):
            iterator = frame.f_locals.get("self")
            return _owner_of_next_batch(iterator) if hasattr(iterator, "_workers") else None
    return None


def _owner_of_next_batch(iterator: Any) -> LoaderWorker | None:
    try:
        index = iterator._task_info[iterator._rcvd_idx][0]
        process = iterator._workers[index]
    except LookupError:  # The batch has just come.
        return None
    except AttributeError:
        warn_once("this torch does not tell which loader worker has the next batch")
        return None
    return LoaderWorker(index, process.pid, state_of(process.pid))
