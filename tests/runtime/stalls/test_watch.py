"""One rank's watchdog, on a fake clock. The tests take its looks themselves."""

import json
import re
import time
from pathlib import Path

import pytest

from stepwatch import StallReport
from stepwatch.runtime.run.loop import Loop
from stepwatch.runtime.run.run import Member, run_of
from stepwatch.runtime.stalls.local_rank import ThisRank
from stepwatch.runtime.stalls.timer import Limits
from stepwatch.runtime.stalls.watch import StallWatch
from stepwatch.runtime.steps.recorder import Recorder
from stepwatch.runtime.steps.timeline import Section
from tests.support.clock import FakeClock
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("no_faults")


class Rank(Member):
    def __init__(self, on_stall="log", **limits):
        self.clock, self.alerts = FakeClock(), []
        self.recorder, self.run = Recorder(self.clock), run_of(Loop(owner=self, framework="test"))
        self.run.members.append(self)  # Not `join`, which would start the run's thread.
        local = ThisRank(self.run.backend, "host", self.recorder, Limits(**limits))
        self.watch = StallWatch(self.run, self.run.output("run"), local, on_stall)

    def on_finding(self, finding):
        self.alerts += [finding] * (finding.kind != "slow")

    def stay(self, phase, seconds):
        self.recorder.enter(phase)
        self.wait(seconds)

    def wait(self, seconds):
        self.watch.check()
        for _ in range(round(seconds * 4)):
            self.clock.advance(0.25)
            self.watch.check()

    def train(self, steps, **seconds):
        for _ in range(steps):
            for phase in ("data", "forward"):
                self.stay(phase, seconds.get(phase, 0.25))
            self.recorder.end_step()

    @property
    def kinds(self):
        return [alert.kind for alert in self.alerts if alert.kind != "culprit"]

    def close(self):
        self.watch.close(failed=False)
        self.run.leave(self, lambda output: None)


@pytest.fixture
def make_rank():
    made = []
    yield lambda **options: made.append(Rank(**options)) or made[-1]
    for rank in made:
        rank.close()


@pytest.mark.parametrize(("usual", "limit"), [(0.25, 30), (5, 100)])
def test_a_stall_is_longer_than_both_limits(make_rank, log, usual, limit):
    rank = make_rank()
    rank.train(3, forward=usual)
    rank.stay("data", 0.25)
    rank.stay("forward", limit)
    assert (rank.kinds, rank.watch.is_stalling()) == ([], False)
    rank.wait(0.25)
    assert (rank.kinds, rank.watch.is_stalling()) == (["stall"], True)
    assert re.match(r"stepwatch: STALL on rank 0: \w+ ?s in forward at step 4 \(usual", log.text)


def test_each_phase_has_its_own_usual_time(make_rank):
    rank = make_rank()
    rank.train(3)
    for _ in range(2):
        rank.stay("checkpoint", 200)
        rank.stay("validation", 100)
    assert rank.kinds == []
    rank.stay("data", 31)
    assert [alert.phase for alert in rank.alerts[:1]] == ["data"]


@pytest.mark.parametrize(
    "phase", ["checkpoint", "epoch end", "data (epoch start)", "validation (start of loader 1)"]
)
def test_a_rare_phase_is_slow_past_its_usual_limit_and_a_stall_at_grace(make_rank, log, phase):
    rank = make_rank(grace_seconds=100)
    rank.stay(phase, 0.25)
    rank.train(1)
    rank.stay(phase, 100)
    assert rank.kinds == []
    lengths = [re.search(r"rank 0, (.*?) in ", line)[1] for line in log.having("SLOW")]
    assert lengths == ["30 s", "1m00s"]
    assert f"in {phase} (usual 250 ms): test_watch.py:" in log.text
    rank.wait(0.25)
    assert rank.kinds == ["stall"]


def test_a_section_has_its_name_and_limit_whatever_is_marked_inside(make_rank, log):
    rank = make_rank(grace_seconds=10)
    rank.train(3)
    rank.recorder.begin_section(Section("upload", seconds=50))
    rank.stay("validation", 50)
    assert log.lines == []
    rank.wait(0.25)
    assert log.having("STALL on rank 0: 50 s in upload at step 3")


def test_a_section_that_reports_progress_stalls_only_once_that_stops(make_rank):
    rank, done = make_rank(grace_seconds=10), [0]
    rank.recorder.begin_section(Section("resume replay", status=lambda: str(done)))
    for done[0] in range(5):
        rank.wait(8)
    assert rank.kinds == []
    rank.wait(3)
    assert rank.kinds == ["stall"]


def test_the_first_step_has_grace(make_rank, log):
    rank = make_rank(grace_seconds=100)
    rank.stay("forward", 100)
    assert rank.kinds == []
    rank.wait(1)
    assert log.having("in forward at step 1 (no usual time yet)")


def test_the_alert_repeats_at_growing_intervals_until_the_job_recovers(make_rank, log):
    rank = make_rank()
    rank.train(3)
    rank.stay("data", 300)
    rank.recorder.enter("forward")
    assert not rank.watch.is_stalling()
    rank.wait(0.25)
    lengths = [re.search(r"rank 0: (.*) in data", line)[1] for line in log.having("STALL on")]
    assert lengths == ["30 s", "1m00s", "2m01s", "4m02s"]
    assert log.having("stepwatch: RECOVERED after 5m00s")
    assert rank.kinds == ["stall"] * 4 + ["recovered"]


def test_a_job_that_was_stopped_or_whose_wall_clock_jumped_has_not_stalled(make_rank, monkeypatch):
    rank = make_rank()
    rank.train(3)
    rank.stay("data", 1)
    rank.clock.advance(3600)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 86400)
    rank.wait(20)
    assert rank.kinds == []


def test_the_profilers_own_work_is_no_stall(make_rank):
    rank = make_rank()
    rank.train(3)
    for seconds in (0.25, 0.25, 300):  # Quick starts must not make a long export look odd.
        rank.recorder.begin_section(section := Section("profiler"))
        rank.wait(seconds)
        rank.recorder.end_section(section)
    assert rank.kinds == []


def test_nothing_is_said_once_the_run_has_raised(make_rank):
    rank = make_rank()
    rank.train(3)
    rank.watch.close(failed=True)
    rank.stay("data", 100)
    assert (rank.alerts, rank.watch.is_stalling()) == ([], False)


@pytest.mark.parametrize("steps, kinds", [(0, ["stall"]), (2, ["stall", "recovered"])])
def test_an_exception_that_ends_a_stall_is_no_recovery(steps, kinds, make_rank):
    rank = make_rank()
    rank.train(3)
    rank.stay("forward", 32)
    for _ in range(steps):
        rank.recorder.end_step()
    rank.recorder.enter("epoch end")
    rank.watch.close(failed=True)
    assert rank.kinds == kinds


def test_a_callable_gets_the_report_that_is_in_the_run_folder(make_rank, log):
    reports = []
    rank = make_rank(on_stall=reports.append)
    rank.train(3)
    rank.stay("data", 100)
    (report,) = wait_until(lambda: reports)

    assert (report.cause, report.culprits, report.train_step) == ("hang", (0,), 4)
    (stored,) = Path("run/stalls").glob("*.json")
    assert StallReport.from_dict(json.loads(stored.read_text())) == report
    assert len(log.having("STALL culprit: rank 0, in data at step 4: test_watch.py:")) == 1
    assert "self.watch.check()" in log.text
    assert "self.watch.check()" in stored.with_suffix(".txt").read_text()


def test_a_callable_that_raises_costs_a_warning(make_rank, log):
    rank = make_rank(on_stall=lambda report: 1 / 0)
    rank.train(3)
    rank.stay("data", 32)
    wait_until(lambda: log.having("on_stall failed (ZeroDivisionError"))
    log.lines.clear()
