"""Find the files of one rank, and read those that are needed."""

import csv
import posixpath
import re
import sqlite3
from collections.abc import Callable

from ....common.errors import InputError
from ..listing import list_files
from . import databases, text_files
from .layout import OUTPUT, inner_path, rank_folder
from .recording import Recording

TIMELINE = r"trace_view\.json"
_FOLDER_NAME = re.compile(r"([^/]+)_\d+_\d{14,17}_ascend_(?:pt|ms)/?\Z")  # Host, process and time.
_RANK_IN_NAME = re.compile(r"(?:profiler(?:_info)?_|(?<![a-z])rank[-_]?)(\d{1,6})(?!\d)")
_DAMAGE = (ValueError, TypeError, KeyError, OverflowError, csv.Error, sqlite3.Error, OSError)


class RankFiles:
    """`trace` is a rank's ASCEND_PROFILER_OUTPUT, or a timeline that was exported on its own."""

    def __init__(self, trace: str) -> None:
        self.trace, self._folder = trace, rank_folder(trace)
        if self._folder is None:
            self._files = {"trace_view.json": trace}
            return
        listed = sorted(list_files(self._folder) or [], key=len, reverse=True)
        self._files = {posixpath.basename(inner_path(file)): file for file in listed}

    def find(self, pattern: str) -> str | None:
        names = (name for name in sorted(self._files) if re.fullmatch(pattern + r"(\.gz)?", name))
        return self._files.get(next(names, ""))

    def read(self) -> Recording:
        """A damaged file costs only what no other file repeats, and a note."""
        recording, damage = Recording(), []

        def add(pattern: str, read: Callable[[Recording, str], None]) -> None:
            if (path := self.find(pattern)) is None:
                return
            try:
                read(recording, path)
            except _DAMAGE as error:
                name, cause = posixpath.basename(inner_path(path)), str(error)
                damage.append(f"{name} is damaged: {cause.removeprefix(f'{path}: ')[:200]}")

        add(r"profiler_info(_\d+)?\.json", text_files.add_info)
        add(r"profiler_metadata\.json", text_files.add_metadata)
        add(r"ascend_(pytorch|mindspore)_profiler(_\d+)?\.db", databases.add_profile)
        has_tasks = bool(recording.kernels.names) and not damage
        add(r"communication\.json", text_files.add_communication)
        add(r"communication_matrix\.json", text_files.add_matrix)
        add(r"step_trace_time\.csv", text_files.add_step_totals)
        add(r"(analysis|communication_analyzer)\.db", databases.add_analysis)
        if not has_tasks:
            add(TIMELINE, text_files.add_timeline)
            noted = len(damage)
            add(r"kernel_details\.csv", text_files.add_kernels)
            if len(damage) > noted and recording.totals:  # A part would pass for the whole.
                recording.kernels, recording.device_steps = Recording().kernels, {}

        times = (recording.kernels, recording.computing, recording.host)
        if not any(recording.calls) and not any(each.names for each in times):
            raise InputError(f"{self.trace}: {damage[0] if damage else self._why_empty()}")
        recording.notes += damage
        self._add_names(recording)
        return recording

    def _why_empty(self) -> str:
        if any(f"{OUTPUT}/" in file for file in self._files.values()) or self._folder is None:
            return "holds no calls, kernels or steps of an Ascend profile"
        return (
            "the profile has not been parsed yet: run torch_npu.profiler.profiler.analyse or "
            "mindspore.profiler.profiler.analyse on its folder"
        )

    def _add_names(self, recording: Recording) -> None:
        own = posixpath.basename(inner_path(self._folder or self.trace))
        for name in [*(name for name in self._files if "profiler" in name), own]:
            if found := _RANK_IN_NAME.search(name):
                recording.name_rank(found[1])
        if found := _FOLDER_NAME.search(own):
            recording.host_name = recording.host_name or found[1]
