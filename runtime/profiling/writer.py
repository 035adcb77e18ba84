"""The thread that takes an exported window to the run folder, and its summary towards rank 0."""

from __future__ import annotations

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
from typing import Any, NamedTuple

from ...common.guard import shielded
from ...common.log import info, warn
from ...common.ticker import Ticker
from ...formats.version import FORMAT, VERSION
from ..run.helper import Helper
from ..run.run import Run
from .exchange import Delivery, SummaryTransport
from .pairing import GlooCalls
from .schedule import Window, step_range
from .settings import Settings
from .trace_file import finish_trace, summary_bytes

_MOST_WAITING = 256
_MOST_WAITING_BYTES = 4 << 30


@dataclass(frozen=True)
class Export:
    """A window as the training thread hands it over."""

    path: str
    window: Window
    steps: list[int]
    unfinished_step: int | None
    partial: bool
    groups: list[dict[str, Any]]
    calls: GlooCalls
    pause_seconds: float
    time: float = field(default_factory=time.time)


class _Waiting(NamedTuple):
    work: Callable[[], None]
    size: int = 0


class TraceWriter:
    def __init__(
        self,
        run: Run,
        settings: Settings,
        on_trace_ready: Callable[[str], object] | None,
        courier: SummaryTransport | None,
    ) -> None:
        import torch

        self._run = run
        self._settings = settings
        self._on_trace_ready = on_trace_ready
        self._courier = courier
        self._worker_name = settings.worker_name or f"{run.host}_{os.getpid()}"
        self._torch_version = str(torch.__version__)
        self._waiting: deque[_Waiting] = deque()
        self._kept: deque[str] = deque()
        self._side = Helper.share()
        self._ticker = Ticker("traces", 1.0, self._work, finish=self._finish)
        self._ticker.start()
        if courier:
            self._waiting.append(_Waiting(courier.open))
            self._ticker.wake()

    @property
    def is_behind(self) -> bool:
        sizes = [each.size for each in self._waiting.copy()]
        return sum(map(bool, sizes)) >= _MOST_WAITING or sum(sizes) >= _MOST_WAITING_BYTES

    def scratch_path(self) -> str:
        """A place on the local disk, which keeps the pause short wherever the run folder is."""
        return f"{self._side.scratch_path()}.json"

    def add(self, export: Export) -> None:
        self._waiting.append(_Waiting(partial(self._write, export), os.path.getsize(export.path)))
        self._ticker.wake()

    def add_nothing(self, window: Window, reason: str) -> None:
        """Tell rank 0 not to wait for this rank."""
        if self._courier and len(self._waiting) < 10 * _MOST_WAITING:
            delivery = Delivery(window, self._run.rank, None, reason)
            self._waiting.append(_Waiting(partial(self._courier.deliver, delivery, None)))
            self._ticker.wake()

    def close(self, deadline: float) -> None:
        if not self._ticker.stop(max(deadline - time.monotonic(), 0.0)):
            warn(f"rank {self._run.rank} leaves its last trace unfinished: finish_seconds is over")
            self._waiting.clear()
        self._side.release()

    def _work(self) -> None:
        while self._waiting:
            with shielded("sending a trace's summary to rank 0"):
                self._waiting.popleft().work()
        self._side.rest()
        if self._courier:
            self._courier.collect_receipts(wait=False)

    def _finish(self) -> None:
        self._work()
        if self._courier:
            self._courier.collect_receipts(wait=True)

    def _write(self, export: Export) -> None:
        folder, packed = self._run.folder, export.path + ".gz"
        name = f"traces/{export.window.name(self._run.id)}/{self._file_name(export)}"
        summary = None
        with shielded("finishing a trace"):
            self._side.call(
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
            if self._courier:
                summary = self._side.call(summary_bytes, packed, folder.url(name))
        for path in (export.path, packed):
            with suppress(OSError):
                os.unlink(path)
        if self._courier:
            problem = None if summary else "it could not finish its trace"
            drop = None if self._settings.keep_traces else partial(self._remove, name)
            self._courier.deliver(Delivery(export.window, self._run.rank, summary, problem), drop)

    def _store(self, export: Export, packed: str, name: str) -> None:
        folder, keep_last = self._run.folder, self._settings.keep_last
        try:
            folder.put_file(name, packed)
        except FileNotFoundError:  # A rank that is windows ahead removed the empty folder.
            folder.put_file(name, packed)
        place, pause = posixpath.dirname(name), round(export.pause_seconds, 6)
        self._run.events.write("window", steps=export.steps, folder=place, pause_seconds=pause)
        if self._run.rank == 0 and self._courier is None:
            info(f"trace of {step_range(export.steps[0], export.steps[-1])}: {folder.url(place)}")
        if self._on_trace_ready:
            with shielded("on_trace_ready"):
                self._on_trace_ready(folder.address(name))
        if keep_last is not None:
            self._kept.append(name)
            while len(self._kept) > keep_last:
                self._remove(self._kept.popleft())

    def _remove(self, name: str) -> None:
        folder = self._run.folder
        folder.remove(name)
        folder.remove_if_empty(posixpath.dirname(name))

    def _file_name(self, export: Export) -> str:
        worker = re.sub(r"[^A-Za-z0-9_-]+", "_", self._worker_name)[:100].strip("_-") or "worker"
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(export.time))
        return f"{worker}.rank{self._run.rank}.{stamp}.pt.trace.json.gz"

    def _metadata(self, export: Export) -> dict[str, Any]:
        run, window = self._run, export.window
        return {
            "format": FORMAT,
            "rank": run.rank,
            "world_size": run.world_size,
            "run_id": run.id,
            "window": window.name(run.id),
            "steps": export.steps,
            "planned_steps": window.stop - window.start,
            "partial": export.partial,
            "reason": window.reason,
            "host": run.host,
            "pid": os.getpid(),
            "worker_name": self._worker_name.encode(errors="replace").decode(),
            "time": export.time,
            "pause_seconds": export.pause_seconds,
            "versions": {
                "stepwatch": VERSION,
                "torch": self._torch_version,
                "python": platform.python_version(),
            },
            "settings": self._settings.describe(),
            "metadata": self._settings.metadata,
            "groups": export.groups,
        }
