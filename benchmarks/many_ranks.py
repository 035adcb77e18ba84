"""A stall among up to 1,024 simulated ranks, settled through a real TCPStore on loopback.

Each rank has its own connection and runs the real exchange, alarm and verdict. Only what a rank
says about itself is made up. Four threads take turns to poll for all of them, so times err on the
slow side.
"""

import argparse
import logging
import os
import queue
import resource
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

from stepwatch.common.log import logger
from stepwatch.formats.run_folder import RunFolder
from stepwatch.formats.stall_report import Collective, Frame, RankState
from stepwatch.runtime.ranks.store import Store
from stepwatch.runtime.stalls.alarm import Alarm
from stepwatch.runtime.stalls.announcer import Announcer
from stepwatch.runtime.stalls.exchange import Exchange
from stepwatch.runtime.stalls.processes import Process
from stepwatch.runtime.stalls.snapshot import Snapshot
from stepwatch.runtime.stalls.timer import Limits, Reading
from stepwatch.runtime.steps.recorder import Position
from tests.support.ranks import store_on_loopback
from tests.support.waiting import wait_until

DEFAULT_LIMITS = Limits(30.0, 20.0, 600.0)
FRAMEWORK = tuple(
    Frame(f"/env/site-packages/lightning/loops/loop_{depth}.py", 100 + depth, "run")
    for depth in range(40)
)
USERS_LINE = Frame("/job/dataset.py", 57, "__getitem__")


class CountedConnection:
    """Counts the calls on a store."""

    def __init__(self, port):
        from torch.distributed import TCPStore

        self.calls = 0
        self._store = TCPStore("127.0.0.1", port, timeout=timedelta(seconds=60))

    def __getattr__(self, name):
        self.calls += 1
        return getattr(self._store, name)


class SimulatedRank:
    def __init__(self, rank, world_size, port, folder, reports, poll_seconds):
        self.rank, self.since = rank, 0.0
        self.overdue = self.at_fault = self.frozen = False
        self.connection = CountedConnection(port)
        events = SimpleNamespace(write=lambda kind, **fields: None)
        run = SimpleNamespace(
            id="simulated", rank=rank, world_size=world_size, folder=folder, events=events
        )
        self.alarm = Alarm(run, lambda alert: None)
        self.announcer = Announcer(run, lambda alert: None, lambda got, _: reports.append(got))
        self.exchange = Exchange(
            self,
            lambda: Store(self.connection, "stalls/"),
            self.announcer.announce,
            rank=rank,
            world_size=world_size,
            poll_seconds=poll_seconds,
            hosts_store=False,
        )

    def stall(self):
        self.overdue = True
        reading = Reading(Position(self._phase(), self.since, 841), 30.0, 0.06, 30.0)
        self.alarm.sound(reading, lambda: not self.at_fault)

    def is_overdue(self):
        return self.overdue

    def is_busy(self):
        return False

    def is_working(self):
        return not self.overdue

    def status(self):
        state = RankState(self.rank, "moving", f"node{self.rank // 8}", 1, self._phase(), 841)
        return Snapshot(state, Process(1), self.since)

    def is_blocked(self):
        return False

    def work_seen(self):
        return None

    def snapshot(self, with_dump=True):
        status = self.status()
        call = Collective("all_reduce", 1682 - self.at_fault, "0", finished=self.at_fault)
        activity, line = ("stuck", USERS_LINE) if self.at_fault else ("waiting", None)
        state = replace(status.state, activity=activity, seconds=30.0, line=line, collective=call)
        stack = (*FRAMEWORK, line) if line else FRAMEWORK
        return replace(status, state=state, stacks={"training": stack})

    def _phase(self):
        return "data" if self.at_fault else "backward"


class SimulatedJob:
    def __init__(self, world_size, folder, poll_seconds=DEFAULT_LIMITS.poll_seconds):
        self.server = store_on_loopback()
        self.reports = []
        common = (self.server.port, RunFolder(folder), self.reports, poll_seconds)
        self.ranks = [SimulatedRank(rank, world_size, *common) for rank in range(world_size)]

    def __enter__(self):
        self._start_polling(spread_seconds=self.ranks[0].exchange.poll_seconds)
        wait_until(lambda: self.server.add("stalls/members", 0) == len(self.ranks), "all to join")
        return self

    def __exit__(self, *_):
        self._stop_polling()
        for rank in self.ranks:
            rank.announcer.close()

    def _start_polling(self, spread_seconds):
        self._due, self._ended = queue.PriorityQueue(), threading.Event()
        for index in range(len(self.ranks)):
            self._due.put((time.monotonic() + spread_seconds * index / len(self.ranks), index))
        self._threads = [threading.Thread(target=self._poll_in_turn, daemon=True) for _ in range(4)]
        for thread in self._threads:
            thread.start()

    def _stop_polling(self):
        self._ended.set()
        for thread in self._threads:
            thread.join()

    def _poll_in_turn(self):
        while True:
            due, index = self._due.get()
            rank = self.ranks[index]
            ended = self._ended.wait(due - time.monotonic())
            if not (ended or rank.frozen):
                rank.exchange.poll()
            self._due.put((time.monotonic() + rank.exchange.poll_seconds, index))
            if ended:
                return

    def calls(self):
        return sum(rank.connection.calls for rank in self.ranks)

    def stall(self, culprit, frozen):
        """Return the report, once it has been written."""
        self._stop_polling()
        self.ranks[culprit].at_fault, self.ranks[culprit].frozen = True, frozen
        for rank in self.ranks:
            if not rank.frozen:
                rank.stall()
        self._start_polling(spread_seconds=0.0)  # A rank that has just stalled polls at once.
        return wait_until(lambda: self.reports, "a verdict")[0]


@contextmanager
def captured_log():
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    handlers, logger.handlers = logger.handlers, [handler]
    try:
        yield lines
    finally:
        logger.handlers = handlers


def measure(world_size, frozen):
    culprit = world_size * 2 // 3
    with (
        tempfile.TemporaryDirectory() as folder,
        captured_log() as lines,
        SimulatedJob(world_size, folder) as job,
    ):
        time.sleep(1)
        before, began = job.calls(), time.monotonic()
        time.sleep(3)
        healthy = (job.calls() - before) / (time.monotonic() - began)
        before, began = job.calls(), time.monotonic()
        report = job.stall(culprit, frozen)
        seconds, calls = time.monotonic() - began, job.calls() - before
        time.sleep(3)  # Any second verdict would have come by now.
    verdicts = sum("STALL culprit" in line for line in lines)
    right = report.culprits == (culprit,)
    print(
        f"{world_size:>6} {'frozen' if frozen else 'hang':>7} {healthy:>16.0f} "
        f"{healthy / world_size:>9.1f} {calls / world_size:>21.1f} {seconds:>10.2f} "
        f"{verdicts:>9} {len(lines):>10} {'yes' if right else 'NO':>6}",
        flush=True,
    )
    return right and verdicts == 1 and seconds < 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    sizes = (16, 64) if parser.parse_args().quick else (64, 256, 1024)
    # Torch looks up a name for each connection, and warns if it finds none. Spare the resolver.
    os.environ.update(RES_OPTIONS="attempts:0", TORCH_CPP_LOG_LEVEL="ERROR")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 8192), most_files))
    print(
        " ranks   fault  healthy calls/s  per rank  verdict's calls/rank  verdict s"
        "  verdicts  log lines  right"
    )
    results = [measure(size, frozen) for size in sizes for frozen in (False, True)]
    raise SystemExit(not all(results))


if __name__ == "__main__":
    main()
