import os
import socket
import subprocess
import sys

import pytest

from stepwatch.common.processes import pid_namespace
from stepwatch.reports.terminal.follower import Follower
from stepwatch.reports.terminal.live import health, news
from tests.reports.made_up import BEGAN, LATER_RUN, RUN, MadeUpRun
from tests.support.clock import FakeClock

HERE = {"host": socket.gethostname(), "pid_namespace": pid_namespace()}


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture(scope="module")
def ended_pid():
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as process:
        return process.pid


def follow(run, clock, clock_ahead=0):
    run.beat()
    return Follower(str(run.folder), clock, lambda: BEGAN + run.now + clock_ahead)


def conditions(follower, clock, *pauses):
    return [clock.advance(pause) or follower.look().condition for pause in pauses]


def test_a_slow_job_with_a_heartbeat_is_alive(tmp_path, clock):
    run = MadeUpRun(tmp_path)
    follower = follow(run, clock)
    for _ in range(40):
        run.now += 15
        run.beat(last_step_time=BEGAN)
        assert conditions(follower, clock, 15) == ["running"]
    assert health(follower.look()) == "RUNNING: the job is alive; no step for 10m00s, in backward"


def test_a_job_on_another_host_goes_silent_and_then_dead(tmp_path, clock):
    follower = follow(MadeUpRun(tmp_path), clock)
    assert conditions(follower, clock, 15, 10, 90, 10) == ["running", "silent", "silent", "dead"]


def test_an_object_stores_slower_heartbeat_gets_more_time(tmp_path, clock):
    run = MadeUpRun(tmp_path)
    follower = follow(run, clock)
    run.write("progress.json", run_id=RUN, interval_seconds=15)
    assert conditions(follower, clock, 0, 40, 10) == ["running", "running", "silent"]


def test_a_host_whose_clock_is_behind_is_not_called_dead(tmp_path, clock):
    run = MadeUpRun(tmp_path)
    follower = follow(run, clock, clock_ahead=3600)
    assert conditions(follower, clock, 0) == ["silent"]
    run.now += 1
    run.beat()
    assert conditions(follower, clock, 1, 10) == ["running", "running"]


def test_a_process_that_is_gone_is_dead_at_once(tmp_path, clock, ended_pid):
    sight = follow(MadeUpRun(tmp_path, pid=ended_pid, **HERE), clock).look()
    assert health(sight).startswith("DEAD: ")
    assert f"process {ended_pid} on" in health(sight)


def test_a_containers_process_id_says_nothing_here(tmp_path, clock, ended_pid):
    place = {"host": socket.gethostname(), "pid_namespace": (pid_namespace() or 0) + 1}
    run = MadeUpRun(tmp_path, pid=ended_pid, **place)
    assert follow(run, clock).look().condition == "running"


def test_a_process_that_exists_and_writes_nothing_is_frozen_never_dead(tmp_path, clock):
    follower = follow(MadeUpRun(tmp_path, pid=os.getpid(), **HERE), clock)
    assert conditions(follower, clock, 1, 30, 10_000) == ["running", "frozen", "frozen"]


def test_with_rank_0_silent_another_ranks_verdict_is_shown_once(tmp_path, clock):
    run = MadeUpRun(tmp_path)
    follower = follow(run, clock)
    first = follower.look()
    run.stall(culprit=1, recovers=False)
    clock.advance(40)
    second = follower.look()
    assert next(news(second, first)).startswith("STALL culprit: rank 1")
    assert list(news(follower.look(), second)) == []


def test_it_outlasts_a_missing_file_and_follows_the_folders_next_run(tmp_path, clock):
    run = MadeUpRun(tmp_path)
    run.paces()
    follower = follow(run, clock)
    (tmp_path / "progress.json").unlink()
    first = follower.look()
    assert (first.condition, len(first.ranks)) == ("running", 2)
    MadeUpRun(tmp_path, LATER_RUN, stage="test", host="other").beat()
    second = follower.look()
    assert [rank.host for rank in second.ranks] == ["other"]
    assert next(news(second, first)).startswith(f"run {LATER_RUN}")


@pytest.mark.parametrize("state", ["running", "stalled", "interrupted", "failed"])
def test_a_crash_in_any_ranks_log_makes_the_run_a_failure(tmp_path, clock, state):
    run = MadeUpRun(tmp_path)
    follower = follow(run, clock)
    run.beat(state)
    first = follower.look()
    assert not first.is_last  # The dead rank's helper may yet say why.
    run.event("crash", 1, ranks=[1], message="CRASH: rank 1, killed by SIGKILL")
    clock.advance(2)
    second = follower.look()
    assert (second.condition, second.is_last) == ("failed", True)
    assert "CRASH: rank 1, killed by SIGKILL" in news(second, first)


def test_an_interrupted_run_is_over_once_no_crash_has_been_told(tmp_path, clock):
    run = MadeUpRun(tmp_path)
    follower = follow(run, clock)
    run.beat("interrupted")
    assert [clock.advance(pause) or follower.look().is_last for pause in (0, 5)] == [False, True]


def test_the_very_first_fetch_shows_how_long_it_has_lasted(tmp_path, clock):
    run = MadeUpRun(tmp_path, ranks=1)
    follower = follow(run, clock)
    run.now += 70
    run.beat(phase="data", in_phase_seconds=65, step_seconds=None)
    assert list(news(follower.look(), None))[-2:] == [
        "  rank 0 on elsewhere: data for 1m05s | step 0",
        "RUNNING: the job is alive; no step for 1m10s, in data for 1m05s",
    ]


def test_it_outlasts_a_half_written_file(tmp_path, clock):
    follower = follow(MadeUpRun(tmp_path), clock)
    file = tmp_path / "progress.json"
    file.write_bytes(file.read_bytes()[:40])
    assert follower.look().condition == "running"


def test_in_a_folder_of_runs_it_goes_on_to_the_retry(tmp_path, clock):
    MadeUpRun(tmp_path / RUN).beat()
    follower = Follower(str(tmp_path), clock, lambda: BEGAN)
    MadeUpRun(tmp_path / LATER_RUN, LATER_RUN).beat()
    assert follower.look().progress.run_id == RUN
    clock.advance(10)
    assert follower.look().progress.run_id == LATER_RUN
