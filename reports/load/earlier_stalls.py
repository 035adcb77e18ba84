"""The files about stalls that a job's earlier attempts left, each in its own run folder."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress

from ...common.errors import InputError
from ...formats.job import Attempt
from ...formats.run_folder import RunFolder
from .run_record import MOST_STALL_REPORTS, RunRecord, read_stalls


def read_earlier_stalls(record: RunRecord) -> Iterator[tuple[int, Attempt, RunRecord]]:
    """For the newest attempts that stalled and can be read: number from 1, attempt and files."""
    stalled = [
        (number, attempt)
        for number, attempt in enumerate(record.attempts[:-1], 1)
        if attempt.stalls or attempt.ending == "aborted"
    ]
    for number, attempt in stalled[-MOST_STALL_REPORTS:]:
        for folder in _places(record.folder, attempt):
            with suppress(OSError, InputError):
                if (files := read_stalls(folder, attempt.run_id)).events:
                    yield number, attempt, files
                    break


def _places(own: RunFolder, attempt: Attempt) -> Iterator[RunFolder]:
    """Folders get copied, so look nearby first. A URL that a file names is never opened."""
    yield own
    parent = posixpath.dirname(own.address("").rstrip("/"))
    yield RunFolder(posixpath.join(parent, posixpath.basename(attempt.folder)))
    if own.is_local and os.path.isabs(attempt.folder):
        yield RunFolder(attempt.folder)
