"""Ranks that only pretend to train, and run the real link, protocols and detectors."""

import functools
from dataclasses import replace
from types import SimpleNamespace

from stepwatch.analysis.hangs.snapshot import Snapshot
from stepwatch.formats.stall_report import Collective, Frame, RankState
from stepwatch.runtime.profiling.listener import Listener
from stepwatch.runtime.profiling.schedule import Schedule
from stepwatch.runtime.profiling.window_queue import WindowQueue
from stepwatch.runtime.ranks import membership
from stepwatch.runtime.ranks.backend import Backend
from stepwatch.runtime.ranks.link import RankLink
from stepwatch.runtime.ranks.store import Store
from stepwatch.runtime.run.output import Output
from stepwatch.runtime.run.run import Run
from stepwatch.runtime.stalls.messages import Status
from stepwatch.runtime.stalls.processes import Process
from stepwatch.runtime.stalls.timer import Limits, Reading
from stepwatch.runtime.stalls.watch import StallWatch
from stepwatch.runtime.steps.recorder import Position, Step
from stepwatch.runtime.stragglers.step_log import RankFacts
from stepwatch.runtime.stragglers.watch import PaceWatch

FRAMEWORK = tuple(
    Frame(f"/env/site-packages/lightning/loops/loop_{depth}.py", 100 + depth, "run")
    for depth in range(40)
)
USERS_LINE = Frame("/job/dataset.py", 57, "__getitem__")
SHARES = (0.05, 0.3, 0.55, 0.08, 0.02)


class CountedStore:
    """A store that counts calls and the bytes read, and can be made to fail."""

    def __init__(self, raw):
        self.raw, self.calls, self.bytes_read, self.bytes_written, self.is_away = (
            raw,
            0,
            0,
            0,
            False,
        )

    def _call(self, name, key, *values):
        if self.is_away:
            raise RuntimeError("Connection reset by peer")
        self.calls += 1
        result = getattr(self.raw, name)(key, *values)
        if name == "set":
            self.bytes_written += len(values[0])
        elif name in ("multi_get", "compare_set"):
            self.bytes_read += sum(map(len, result)) if name == "multi_get" else len(result)
        return result

    def __getattr__(self, name):
        return functools.partial(self._call, name)


class SimulatedBackend(Backend):
    store_is_a_server = True

    def __init__(self, rank, world_size, shared, dial=None):
        super().__init__(rank, world_size)
        self.connection, self._dial = CountedStore(shared), dial

    def shared_store(self, in_jobs_namespace=False):
        return Store(self.connection)

    def own_store(self):
        if self._dial:
            self.connection.raw = self._dial()
        return Store(self.connection)


class SimulatedTraining:
    """Stands in for ThisRank. It moves until `stand` is called."""

    times_out_in = work = None

    def __init__(self, rank, limits, clock):
        self.rank, self.limits, self.running_seconds = rank, limits, clock
        self.process = Process(
            1000 + rank, "5f0c1b2e-7a44-4c1e-9d55-0a6d2f9b1c33/4026531836", "12.5"
        )
        self.recorder = SimpleNamespace(clock=clock, position=lambda: self.reading.position)
        self.host, self.step, self.dumps = f"node{rank // 8}", 0, 0
        self.move()
        self.look(())

    def move(self):
        self._stay, self.may_be_waiting = None, False

    def stand(self, since, phase="backward", waits_in=None):
        self._stay, self._waits_in = Position(phase, since, self.step), waits_in
        self.may_be_waiting = waits_in is not None

    def look(self, neighbours=()):
        now = self.running_seconds()
        position = self._stay or Position("forward", now, self.step)
        seconds, (slow_after, limit) = (
            now - position.since,
            self.limits.of_phase(position.phase, 0.1),
        )
        self.reading = Reading(position, seconds, 0.1, limit, slow_after)
        return Status(
            host=self.host,
            process=self.process,
            phase=position.phase,
            train_step=position.step,
            since=position.since,
            patience=(self.limits.shortest if self.may_be_waiting else limit) - seconds,
            is_waiting=self.may_be_waiting,
            is_blocked=self.may_be_waiting and seconds > self.limits.stall_seconds,
            is_lingering=seconds > min(limit / 4, self.limits.shortest),
            work=self.work,
        )

    def line(self):
        return USERS_LINE

    def snapshot(self, with_dump):
        self.dumps += with_dump
        phase, _, step = self.reading.position
        state = RankState(self.rank, "moving", self.host, self.process.pid, phase, step, 30.0)
        if self.may_be_waiting:
            call = Collective(self._waits_in if with_dump else "collective", 1682, "0")
            state = replace(state, activity="waiting", collective=call)
        elif self._stay:
            is_busy = self.reading.seconds < self.reading.limit > self.limits.shortest
            state = replace(state, activity="busy" if is_busy else "stuck", line=USERS_LINE)
        return Snapshot(state, {"training": (*FRAMEWORK, state.line) if state.line else FRAMEWORK})

    def farewell(self, note):
        return Snapshot(RankState(self.rank, "left", self.host, note=note))


class SimulatedRank:
    """It is its own `Run`, with no thread: call `tick` and `link.exchange`."""

    report = Run.report
    helper = SimpleNamespace(heard=lambda: None, tell=lambda *_, **__: None)

    def __init__(self, backend, folder, clock, limits=Limits(), recorders=None):  # noqa: B008
        self.backend, self.rank, self.world_size = backend, backend.rank, backend.world_size
        self.is_frozen, self.findings, self.windows, self.members = False, [], [], [self]
        store = backend.shared_store()
        self.id, _ = membership.agree_on_run(store, store, "open", self.rank)
        self.link = RankLink(backend, self.id, "open", clock)
        self.output = Output(str(folder), self.id, self.rank)
        self.output.record = lambda event: None  # Each real rank has a thread and a disk for this.
        self.training = SimulatedTraining(self.rank, limits, clock)
        self.stalls = StallWatch(self, self.output, self.training, "log")
        self.pace = PaceWatch(self.link, lambda: RankFacts(self.training.host), self._report, clock)
        self.queue = WindowQueue(Schedule(0, 0, 1, 2, 1, enabled=False))
        recorders = range(self.world_size) if recorders is None else recorders
        self.listener = Listener(self.link, "windows", self.queue, recorders, 600, clock)

    @property
    def state(self):
        return self.stalls._machine.state

    def wake(self):
        pass

    def on_finding(self, finding):
        self.findings.append(finding)

    def _report(self, finding):
        self.report(finding, self.output)

    def train(self, count, seconds, extra_data_seconds=0.0):
        own = [share * seconds for share in SHARES]
        own[0] += extra_data_seconds
        first, steps = self.training.step + 1, []
        for number in range(first, first + count):
            steps.append(Step(number, 1, 0.0, sum(own), tuple(own), (0.0,) * len(own)))
            self.training.step = self.queue.step = number
            if number >= self.queue.due:
                self.windows += filter(None, [self.queue.take(number)])
                self.queue.rest()
        self.pace.add(steps, 0.0, False)

    def tick(self):
        self.stalls.check()
        self.pace.exchange(self.training.reading.position)
        self.listener.tick()
