"""Makes a verdict known: in the log, the run folder, the sinks, and to the user's callable."""

from __future__ import annotations

import threading
from collections.abc import Callable

from ...common.guard import shielded
from ...common.log import warn
from ...formats.progress import Alert
from ...formats.stall_report import StallReport
from ..run.run import Run
from .evidence import add_source, build_report, log_text, write_report
from .snapshot import Snapshot

_SOURCE_SECONDS = 0.3
_CLOSE_SECONDS = 5.0


class Announcer:
    """Works on threads of its own, since the disk or the user's callable may be what hangs."""

    def __init__(
        self,
        run: Run,
        on_alert: Callable[[Alert], object],
        afterwards: Callable[[StallReport, list[Snapshot]], None],
    ) -> None:
        self._run, self._on_alert, self._afterwards = run, on_alert, afterwards
        self._threads: list[threading.Thread] = []

    def announce(self, snapshots: list[Snapshot], name: str) -> None:
        self._start(lambda: self._announce(snapshots, f"stalls/{self._run.id}-{name}.json"))

    def close(self) -> None:
        for thread in list(self._threads):
            if thread is not threading.current_thread():
                thread.join(_CLOSE_SECONDS)

    def _announce(self, snapshots: list[Snapshot], file_name: str) -> None:
        run = self._run
        drafts = [build_report(run.id, snapshots)]
        self._start(lambda: drafts.append(add_source(drafts[0]))).join(_SOURCE_SECONDS)
        report = drafts[-1]
        text_file = run.folder.url(file_name.removesuffix(".json") + ".txt")
        warn(f"{log_text(report)}\n  Every rank's stacks: {text_file}")
        step = report.train_step or 0
        phase = next((each.phase for each in report.ranks if each.rank in report.culprits), None)
        self._on_alert(Alert("culprit", report.message, step, report.culprits, phase))
        run.events.write(
            "culprit",
            train_step=step,
            ranks=report.culprits,
            message=report.message,
            report=file_name,
        )
        with shielded(f"writing to {run.folder.location}"):
            write_report(run.folder, file_name, report)
        self._afterwards(report, snapshots)

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        guarded_work = shielded("reporting a stall")(work)
        thread = threading.Thread(target=guarded_work, name="stepwatch-stall-report", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return thread
