"""The thread that takes an exported window to the run folder, and its summary towards rank 0."""

import os
import platform
import posixpath
import re
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import torch

from ...common.guard import shielded
from ...common.log import info
from ...common.worker import Worker
from ...formats.events import WindowEvent
from ...formats.trace import GroupMetadata, TraceMetadata
from ...formats.version import VERSION
from ..run.output import Output
from ..run.run import Run
from .pairing import GlooCalls
from .schedule import PlannedWindow, step_range
from .settings import Settings
from .trace_file import finish_trace, packed_summary

_MOST_WAITING = 256
_MOST_WAITING_BYTES = 4 << 30


@dataclass(frozen=True)
class Export:
    """A window as the training thread hands it over."""

    path: str
    window: PlannedWindow
    steps: list[int]
    unfinished_step: int | None
    partial: bool
    groups: list[GroupMetadata]
    calls: GlooCalls
    pause_seconds: float
    time: float = field(default_factory=time.time)


class TraceWriter:
    """`deliver` takes each window's summary, or the reason that there is none, and what removes
    its trace. It is None where nothing is analysed."""

    def __init__(
        self,
        run: Run,
        output: Output,
        settings: Settings,
        on_trace_ready: Callable[[str], object] | None,
        deliver: Callable[[PlannedWindow, bytes | str | None, Callable[[], None] | None], None]
        | None,
    ) -> None:
        self.worker = Worker("traces")
        self._run, self._output, self._settings = run, output, settings
        self._on_trace_ready, self._deliver = on_trace_ready, deliver
        self._worker_name = settings.worker_name or f"{run.host}_{os.getpid()}"
        self._torch_version = str(torch.__version__)
        self._waiting_bytes: deque[int] = deque()
        self._kept: deque[str] = deque()

    @property
    def is_behind(self) -> bool:
        sizes = self._waiting_bytes.copy()
        return len(sizes) >= _MOST_WAITING or sum(sizes) >= _MOST_WAITING_BYTES

    def add(self, export: Export) -> None:
        self._waiting_bytes.append(os.path.getsize(export.path))
        self.worker.submit(partial(self._write, export))

    def add_nothing(self, window: PlannedWindow, reason: str | None) -> None:
        """Tell rank 0 not to wait for this rank. `reason` is None where it was not to record."""
        if self._deliver:
            self.worker.submit(partial(self._deliver, window, reason, None))

    def _write(self, export: Export) -> None:
        self._waiting_bytes.popleft()
        helper, folder, packed = self._run.helper, self._output.folder, export.path + ".gz"
        name = f"traces/{export.window.name(self._run.id)}/{self._file_name(export)}"
        summary = None
        with shielded("finishing a trace"):
            helper.call(
                finish_trace,
                export.path,
                packed,
                self._metadata(export),
                export.calls,
                export.unfinished_step,
                self._settings.operator_shapes,
            )
            # Each part has its own guard: a full run folder must not cost the verdict.
            with shielded(f"writing to {folder.location}"):
                self._store(export, packed, name)
            if self._deliver:
                summary = helper.call(packed_summary, packed, folder.url(name))
        for path in (export.path, packed):
            with suppress(OSError):
                os.unlink(path)
        if self._deliver:
            drop = None if self._settings.keep_traces else partial(self._remove, name)
            self._deliver(export.window, summary or "it could not finish its trace", drop)

    def _store(self, export: Export, packed: str, name: str) -> None:
        folder, keep_last = self._output.folder, self._settings.keep_last
        try:
            folder.put_file(name, packed)
        except FileNotFoundError:  # A rank that is windows ahead removed the empty folder.
            folder.put_file(name, packed)
        place, pause = posixpath.dirname(name), round(export.pause_seconds, 6)
        self._output.record(WindowEvent(steps=export.steps, folder=place, pause_seconds=pause))
        if self._run.rank == 0 and self._deliver is None:
            info(f"trace of {step_range(export.steps[0], export.steps[-1])}: {folder.url(place)}")
        if self._on_trace_ready:
            with shielded("on_trace_ready"):
                self._on_trace_ready(folder.address(name))
        if keep_last is not None:
            self._kept.append(name)
            while len(self._kept) > keep_last:
                self._remove(self._kept.popleft())

    def _remove(self, name: str) -> None:
        folder = self._output.folder
        folder.remove(name)
        folder.remove_if_empty(posixpath.dirname(name))

    def _file_name(self, export: Export) -> str:
        worker = re.sub(r"[^A-Za-z0-9_-]+", "_", self._worker_name)[:100].strip("_-") or "worker"
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(export.time))
        return f"{worker}.rank{self._run.rank}.{stamp}.pt.trace.json.gz"

    def _metadata(self, export: Export) -> TraceMetadata:
        run, window = self._run, export.window
        return TraceMetadata(
            rank=run.rank,
            world_size=run.world_size,
            run_id=run.id,
            window=window.name(run.id),
            steps=export.steps,
            planned_steps=window.stop - window.start,
            partial=export.partial,
            reason=window.reason,
            host=run.host,
            pid=os.getpid(),
            worker_name=self._worker_name.encode(errors="replace").decode(),
            time=export.time,
            pause_seconds=export.pause_seconds,
            versions={
                "stepwatch": VERSION,
                "torch": self._torch_version,
                "python": platform.python_version(),
            },
            settings=self._settings.describe(),
            metadata=self._settings.metadata,
            groups=export.groups,
        )
