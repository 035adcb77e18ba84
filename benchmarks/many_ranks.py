"""Up to 10,000 simulated ranks run every protocol together, through a real TCPStore on loopback.

Each rank has its own connection, and runs the real link, stall machine, pace check, trigger and
summary transport. Only its training is made up. The store and rank 0 have a process each, so that
rank 0 can be measured. All other ranks share two threads, so times err on the slow side.

The job trains with one slow rank, records a triggered window, and then hangs twice.
"""

import argparse
import heapq
import importlib
import logging
import math
import multiprocessing
import os
import random
import resource
import tempfile
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import psutil

from stepwatch.callbacks.profiler.scheduled_profiler import ScheduledProfiler
from stepwatch.callbacks.profiler.summaries import SummaryCollector, SummaryTransport
from stepwatch.common.log import logger
from stepwatch.common.worker import Worker
from stepwatch.runtime.stalls.messages import _WAITING_WITNESSES
from stepwatch.runtime.stalls.timer import Limits
from tests.support.ranks import store_on_loopback
from tests.support.simulated import SimulatedBackend, SimulatedRank

STEP_SECONDS = 0.5
STEPS_BEFORE = 200  # So that the straggler check has its long window too.
SUMMARY = random.Random(0).randbytes(100_000)
SETTINGS = ScheduledProfiler()._settings
FORK = multiprocessing.get_context("fork")


class Script:
    """What the job does now, in memory that all processes share."""

    def __init__(self, size, stall_seconds):
        self.size, self.limits = size, Limits(stall_seconds)
        self.straggler, self.recorders = size // 3, SETTINGS.recorders(size)
        self.port, self.culprit, self.freezes = (FORK.RawValue("i") for _ in range(3))
        self.began, self.hung_at = FORK.RawValue("d", math.inf), FORK.RawValue("d", math.inf)
        self.joined, self.calls = FORK.Value("i"), FORK.Value("q")

    def dial(self):
        from torch.distributed import TCPStore

        return TCPStore("127.0.0.1", self.port.value, timeout=timedelta(seconds=120))

    def make(self, number, shared, folder):
        backend = SimulatedBackend(number, self.size, shared, self.dial)
        rank = SimulatedRank(backend, folder, time.monotonic, self.limits, self.recorders)
        rank.summaries = SummaryTransport(rank, "summaries")
        rank.train(STEPS_BEFORE, STEP_SECONDS)
        return rank

    def play(self, rank):
        """Bring one rank up to the present. False while it is frozen."""
        now, hung_at, training = time.monotonic(), self.hung_at.value, rank.training
        steps = int(max(min(now, hung_at) - self.began.value, 0) / STEP_SECONDS)
        steps -= training.step - STEPS_BEFORE
        if steps > 0:
            rank.train(steps, STEP_SECONDS, 0.2 * STEP_SECONDS * (rank.rank == self.straggler))
        while rank.windows and training.step >= rank.windows[0].stop:
            records = rank.rank in self.recorders
            rank.summaries.deliver(rank.windows.pop(0), SUMMARY if records else None, None)
        if now < hung_at:
            training.move()
        elif rank.rank != self.culprit.value:
            training.stand(hung_at, waits_in="all_reduce")
        elif self.freezes.value:
            return False
        else:
            training.stand(hung_at, "data")
        rank.tick()
        return True


def serve(script):
    store = store_on_loopback()
    script.port.value = store.port
    threading.Event().wait()


def follow(script, folder, numbers):
    """A real rank ticks ten times a second. These tick only when that can change something."""
    logger.handlers, shared = [logging.NullHandler()], script.dial()
    ranks = {number: script.make(number, shared, folder) for number in numbers}
    pause = ranks[numbers[0]].link.round_seconds
    for rank in ranks.values():
        script.play(rank)
        while not rank.link.is_linked:
            rank.link.exchange()
        rank.link.exchange()
    with script.joined.get_lock():
        script.joined.value += len(ranks)
    start = time.monotonic()
    rounds = [(start + pause * at / len(ranks), number) for at, number in enumerate(ranks)]
    alarms, limit_at, witnesses = [], math.inf, set()
    while True:
        if script.hung_at.value + script.limits.stall_seconds != limit_at:
            limit_at = script.hung_at.value + script.limits.stall_seconds
            witnesses = {n for n in ranks if n < _WAITING_WITNESSES or n == script.culprit.value}
            alarms = [(limit_at, number) for number in sorted(witnesses)]
        due, number = heapq.heappop(queue := alarms if alarms and alarms[0] < rounds[0] else rounds)
        if (early := due - time.monotonic()) > 0:
            time.sleep(early)
        rank, before = ranks[number], ranks[number].backend.connection.calls
        if script.play(rank):
            if queue is rounds or rank.link._is_urgent:
                rank.link.exchange()
            for _ in range(3):  # It answers, and in a stall then adds its dump.
                script.play(
                    rank
                ) if due >= limit_at and number in witnesses else rank.listener.tick()
                if not rank.link._is_urgent:
                    break
                rank.link.exchange()
            if queue is alarms and rank.state.value == "healthy" and script.hung_at.value < due:
                heapq.heappush(alarms, (max(rank.stalls._machine._wait_until, due) + 0.1, number))
        with script.calls.get_lock():
            script.calls.value += rank.backend.connection.calls - before
        if queue is rounds:
            heapq.heappush(rounds, (max(due, time.monotonic() - pause / 2) + pause, number))


class Leader:
    """Rank 0, with its real threads."""

    def __init__(self, script, folder):
        self.script, self.process, self.peak = script, psutil.Process(), 0
        self.lines, self.analysed = [], []
        logger.handlers = [logging.Handler()]
        logger.handlers[0].emit = lambda record: self.lines.append(record.getMessage())
        shared = script.dial()
        self.memory_before = self.process.memory_info().rss
        self.rank = rank = script.make(0, shared, folder)
        rank.summaries = SummaryCollector(rank, "summaries", rank.output.folder, SETTINGS)
        rank.summaries._analyse = lambda summaries: self.analysed.append(len(summaries))
        self._worker, self._filed_at = Worker("traces"), 0.0
        rank.link.start()

    def run_until(self, condition, seconds=180):
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            self.script.play(self.rank)
            self.rank.summaries.tick(self._worker)
            if time.monotonic() - self._filed_at > max(2, self.script.size / 500):
                self._filed_at = time.monotonic()
                self.rank.output.keep_current("ranks.json", {"ranks": self.rank.pace.overview()})
            time.sleep(min(0.1, self.rank.stalls.tick_seconds))

    def found(self, kind):
        return [each for each in self.rank.findings if each.kind == kind]

    def counters(self):
        own = self.rank.backend.connection
        return (
            time.monotonic(),
            self.script.calls.value + own.calls,
            own.bytes_read,
            time.process_time(),
        )

    def hang(self, culprit, freezes):
        """The seconds from the limit to the one right verdict."""
        script, before = self.script, len(self.found("culprit"))
        script.culprit.value, script.freezes.value = culprit, freezes
        script.hung_at.value = hung_at = time.monotonic() + 1
        self.run_until(lambda: len(self.found("culprit")) > before)
        seconds = time.monotonic() - hung_at - script.limits.stall_seconds
        self.run_until(lambda: False, 2 * self.rank.link.round_seconds + 2)
        script.began.value += time.monotonic() - hung_at
        script.hung_at.value = math.inf
        self.run_until(lambda: not self.rank.stalls._machine.ruling.is_stalled)
        is_right = [each.ranks for each in self.found("culprit")[before:]] == [(culprit,)]
        return seconds if is_right else math.nan


def lead(script, folder, results):
    leader = Leader(script, folder)
    link = leader.rank.link
    leader.run_until(lambda: script.joined.value == script.size - 1, 600)
    leader.run_until(lambda: False, 2 * link.round_seconds)
    script.began.value, before = time.monotonic(), leader.counters()
    leader.run_until(lambda: leader.rank.training.step > STEPS_BEFORE + 10)
    leader.rank.listener.on_slowdown("benchmark")
    leader.run_until(lambda: leader.found("straggler") and leader.analysed)
    seconds, calls, read, cpu = (
        now - then for now, then in zip(leader.counters(), before, strict=True)
    )
    named = [
        each.train_step for each in leader.found("straggler") if each.ranks == (script.straggler,)
    ]
    times = [leader.hang(script.size * 2 // 3, freezes) for freezes in (False, True)]
    leader.rank.output.flush(30)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - leader.memory_before
    results.send(
        SimpleNamespace(
            calls=calls / seconds,
            read=read / seconds / 1e6,
            cpu=100 * cpu / seconds,
            memory=peak / 1e6,
            hang=times[0],
            frozen=times[1],
            straggler=named[0] - STEPS_BEFORE if named else math.nan,
            summaries=leader.analysed == [len(script.recorders)],
        )
    )


def measure(size, stall_seconds):
    script, (results, sender), processes = Script(size, stall_seconds), FORK.Pipe(False), []

    def start(target, *arguments):
        processes.append(FORK.Process(target=target, args=(script, *arguments), daemon=True))
        processes[-1].start()

    with tempfile.TemporaryDirectory() as folder:
        try:
            start(serve)
            while not script.port.value:
                time.sleep(0.05)
            # As in a real job, every process is older than the run. Those that answer in a stall
            # do not queue behind the heartbeats of all the rest.
            split = min(size, _WAITING_WITNESSES)
            for numbers in filter(None, (range(1, split), range(split, size))):
                start(follow, folder, numbers)
            start(lead, folder, sender)
            while not results.poll(1):
                assert all(each.is_alive() for each in processes), "a process has failed"
            return results.recv()
        finally:
            for process in processes:
                process.kill()
                process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("sizes", nargs="*", type=int, default=[100, 1_000, 10_000])
    arguments = parser.parse_args()
    # torch looks up a name for each connection, and warns if it finds none. Spare the resolver.
    os.environ.update(RES_OPTIONS="attempts:0", TORCH_CPP_LOG_LEVEL="ERROR")
    importlib.import_module("torch.distributed")  # Once, before the forks.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 16_384), most_files))
    print(" ranks  calls/s  MB/s read  CPU %  memory MB  hang s  frozen s  straggler  summaries")
    is_met = True
    for size in [32] if arguments.quick else arguments.sizes:
        got = measure(size, 5.0 if arguments.quick else 30.0)
        print(
            f"{size:>6} {got.calls:>8.0f} {got.read:>10.2f} {got.cpu:>6.1f} {got.memory:>10.1f} "
            f"{got.hang:>7.1f} {got.frozen:>9.1f} {f'step {got.straggler}':>10} "
            f"{'all' if got.summaries else 'NO':>10}",
            flush=True,
        )
        is_met &= got.calls <= 5_000 and got.memory <= 50 and got.hang <= 10 and got.frozen <= 10
        is_met &= got.straggler > 0 and got.summaries
    raise SystemExit(not is_met)


if __name__ == "__main__":
    main()
