"""One run of one loop: its identity, its threads, its helper process and its end."""

from __future__ import annotations

import atexit
import math
import multiprocessing.util
import os
import posixpath
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from ...common.forks import at_fork, fork_safe
from ...common.formatting import printable
from ...common.guard import shielded
from ...common.log import forget_warnings, info, warn
from ...common.processes import pid_namespace
from ...common.ticker import Ticker
from ...common.worker import Worker
from ...formats.events import StartEvent
from ..pytorch.backend import backend_for
from ..ranks import membership
from ..ranks.backend import Backend
from ..ranks.link import RankLink
from ..steps.phases import NESTED_RUN
from ..steps.timeline import Section
from .finding import Finding
from .helper import Helper
from .loop import Loop
from .output import Output

_AGREEMENT_SECONDS = 5.0
_LONGEST_TICK_SECONDS = 0.5


class Member:
    """A callback's part in a run. The run's thread calls `tick`, at least this often."""

    tick_seconds = _LONGEST_TICK_SECONDS

    def tick(self) -> None:
        pass

    def on_finding(self, finding: Finding) -> None:
        pass

    def on_section(self, section: Section, begins: bool) -> None:
        """Called on the training thread."""

    def abandon(self, is_exiting: bool) -> None:
        """The loop is over, and no hook has said so. It is called until the member has left."""


class Run:
    """Get it from `run_of` on the training thread, and `join` it. The last to `leave` ends it."""

    def __init__(self, loop: Loop, outer: Run | None, backend: Backend | None = None) -> None:
        self.backend = backend or backend_for(loop.rank, loop.world_size)
        self.rank, self.world_size = self.backend.rank, self.backend.world_size
        self.host = socket.gethostname()
        self.members: list[Member] = []
        self.is_profiling = False
        """Set from a window's warm-up to its end. Such steps say nothing about the job's pace."""
        self.last_lines: list[str] = []
        """They are logged once every member has had its say."""
        self._loop: Loop | None = loop
        self._stage, self._framework = loop.stage, loop.framework
        self._root = os.fspath(loop.root or os.getcwd())
        self._thread, self._pid = threading.get_ident(), os.getpid()
        self._depth: int = outer._depth + 1 if outer else 0
        self._is_joinable = True
        self._outputs: dict[str, Output] = {}
        self._ticker = Ticker("run", 0.0, self.tick)
        self._undo = ExitStack()
        self.id, slot = self._agree_on_id(f"open/{loop.stage}-{self._depth}")
        self.link = RankLink(self.backend, self.id, slot)
        self.helper = Helper.share()
        self._undo.callback(self.helper.release)
        self._undo.callback(self.link.close)
        if multiprocessing.parent_process():  # Once forked, it ends without `atexit`.
            at_exit = multiprocessing.util.Finalize(None, self._end_with_child, exitpriority=0)
            self._undo.callback(at_exit.cancel)
        if outer:
            self._undo.enter_context(outer.section(Section(NESTED_RUN, math.inf)))

    def output(self, output_dir: str | None) -> Output:
        default = posixpath.join(self._root, "stepwatch", self.id)
        output = Output(default if output_dir is None else output_dir, self.id, self.rank)
        return self._outputs.setdefault(output.folder.location, output)

    def start_event(self) -> StartEvent:
        return StartEvent(
            stage=self._stage,
            framework=self._framework or None,
            rank=self.rank,
            world_size=self.world_size,
            host=self.host,
            pid=self._pid,
            pid_namespace=pid_namespace(),
        )

    def join(self, member: Member) -> None:
        """Call once the member is ready for `tick`."""
        self.members.append(member)
        if len(self.members) == 1:
            _open_runs.append(self)
            self.link.start()
            self._ticker.start()

    def leave(self, member: Member, conclude: Callable[[Output], object]) -> None:
        """From any thread. After the last member, `conclude` is called with each output."""
        with _leaving:
            if member not in self.members:
                return
            self._is_joinable = False
            self.members.remove(member)
            if self.members:
                return
            _open_runs[:] = [run for run in _open_runs if run is not self]
        self._ticker.stop(1.0)
        self._loop = None  # It may hold the framework's frames, and so the model.
        for line in self.last_lines:
            info(line)
        with self._undo:
            for output in self._outputs.values():
                output.flush()
                with shielded("closing the run"):
                    conclude(output)

    def wake(self) -> None:
        self._ticker.wake()

    def tick(self) -> None:
        is_abandoned = self._is_abandoned()
        for member in list(self.members):
            with shielded("watching the run"):
                member.abandon(is_exiting=False) if is_abandoned else member.tick()
        self._ticker.seconds = min([1.0, *(member.tick_seconds for member in self.members)])

    def report(self, finding: Finding, output: Output, aloud: bool = True) -> None:
        """Log a finding, store it, and tell every member, so that it reaches the sinks."""
        if aloud:
            warn("\n".join(filter(None, (printable(finding.message), finding.details))))
        output.record(finding.to_event())
        for member in list(self.members):
            member.on_finding(finding)

    @contextmanager
    def section(self, section: Section) -> Iterator[None]:
        members = list(self.members)
        self._tell_of_section(members, section, True)
        try:
            yield
        finally:
            self._tell_of_section(members[::-1], section, False)

    def _tell_of_section(self, members: list[Member], section: Section, begins: bool) -> None:
        for member in members if os.getpid() == self._pid else ():
            with shielded("marking a section"):
                member.on_section(section, begins)

    def _end_with_child(self) -> None:
        if threading.get_ident() == self._thread:  # The child still waits for its other threads.
            close_abandoned_runs(is_exiting=True)

    def _is_abandoned(self) -> bool:
        still_running = self._loop and self._loop.still_running
        return bool(still_running and not still_running())

    def _agree_on_id(self, slot: str) -> tuple[str, str | None]:
        """The id and its slot in the store, or an id of this rank's own and None."""

        def agree() -> str | None:
            slots, runs = self.backend.shared_store(True), self.backend.shared_store()
            if slots is None or runs is None:
                return None
            run_id, dead = membership.agree_on_run(slots, runs, slot, self.rank)
            if dead:
                membership.remove_keys(runs.under(dead))
            return run_id

        with shielded("reaching the other ranks"):
            if self.world_size > 1 and (agreed := Worker("link").call(agree, _AGREEMENT_SECONDS)):
                return agreed, slot
        return membership.new_run_id(), None


_open_runs: list[Run] = []
_leaving = fork_safe(threading.Lock())


def run_of(loop: Loop) -> Run:
    """The run that another callback of this loop has just begun, or a new one."""
    close_abandoned_runs()
    run = run_of_this_thread()
    if run and run._is_joinable and run._loop and run._loop.owner is loop.owner:
        return run
    if run is None:
        forget_warnings()
    return Run(loop, outer=run if run and run._is_joinable else None)


def run_of_this_thread() -> Run | None:
    """The innermost one. A tuner may run several fits at once, each on its own thread."""
    thread = threading.get_ident()
    return next((run for run in reversed(_open_runs) if run._thread == thread), None)


def close_abandoned_runs(is_exiting: bool = False) -> None:
    """A new run must not count as nested in one whose `fit` has raised without a hook."""
    for run in _open_runs[::-1]:
        for member in list(run.members) if is_exiting or run._is_abandoned() else ():
            with shielded("ending the run"):
                member.abandon(is_exiting)


atexit.register(close_abandoned_runs, is_exiting=True)
at_fork(after_in_child=_open_runs.clear)
