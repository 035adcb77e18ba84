"""Hangs before a job's first run, and a first rank that leaves its run early."""

import gc
import multiprocessing
import re
import threading
import time
from pathlib import Path

import pytest

from stepwatch import TimeMonitor
from stepwatch._cli import main
from stepwatch.callbacks.monitor import start_up
from tests.support.ranks import Ranks, run_ranks
from tests.support.training import TinyModel, loader, quiet_trainer
from tests.support.waiting import wait_until

JOB = Path(__file__).with_name("start_up_job.py")


def our_threads():
    return [each.name for each in threading.enumerate() if each.name == "stepwatch-start-up"]


@pytest.mark.parametrize(("case", "late"), [("before the group", 1), ("main process first", 0)])
def test_the_late_rank_and_its_line_are_named_and_the_job_goes_on(case, late, capsys):
    with Ranks([JOB, case, late]) as ranks:
        ranks.wait_for("STALL culprit")
        ranks.wait_for("SINK start-up stalled")
        assert main(["stacks", "run"]) == 0
        Path("go on").touch()
        outcomes, output = ranks.wait(), ranks.output
    where = r"in start-up: start_up_job.py:\d+ in load_weights"
    assert re.search(rf"STALL culprit: rank {late}, {where} .*; rank {1 - late} waits in", output)
    assert re.search(rf"SLOW: rank {late}, .* {where}", output)
    assert re.search(rf"rank {late}: stuck for .*, {where}", capsys.readouterr().out)
    assert [each.status for each in outcomes] == [0, 0]
    assert output.count("SINK start-up finished") == output.count("training goes on") == 0
    assert "SINK fit finished []" in output


def test_a_rank_0_that_never_opens_the_store_is_named():
    with Ranks([JOB, "before the group", 0], env={"RANK_0_HOSTS": "1"}, hosted=False) as ranks:
        ranks.wait_for("STALL culprit: rank 0, does not answer (it hosts the store; it has not rea")
        ranks.wait_for("SLOW: rank 0")
        assert "STALL" not in ranks.processes[0].output


def test_no_success_is_announced_while_others_wait_for_rank_0():
    with Ranks([JOB, "stops early", 0]) as ranks:
        ranks.wait_for("results in")
        first = ranks.processes[0].output
    assert "rank 0 has left its loop after step 5, and a later step waits for it on rank 1" in first
    assert "SINK fit failed" in first and "fit finished" not in first


def test_ranks_that_all_stop_early_or_join_later_have_finished():
    first, second = run_ranks([JOB, "all stop early", 0])
    assert len(first.having("SINK fit finished")) == 2
    assert first.having("threads: []") and second.having("threads: []")


def test_a_monitor_that_is_never_used_starts_nothing_in_a_notebook():
    monitor = TimeMonitor(stall_seconds=0.01, grace_seconds=0.01)
    assert not our_threads() and not monitor.is_running


def test_one_that_is_thrown_away_under_a_launcher_stops_watching(monkeypatch, log):
    monkeypatch.setattr(start_up, "_has_had_a_run", False)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monitor = TimeMonitor(stall_seconds=0.2)
    assert our_threads()
    del monitor
    gc.collect()
    wait_until(lambda: not our_threads())
    assert log.lines == [] and not Path("stepwatch").exists()


def test_a_long_setup_in_lightning_is_slow_and_no_stall(log, no_faults, without_reports):
    class Model(TinyModel):
        def setup(self, stage):
            while len(log.having("SLOW")) < 3:
                time.sleep(0.05)
            monitor.stall_seconds, monitor.grace_seconds = 30, 600

    monitor = TimeMonitor(stall_seconds=0.2, grace_seconds=0.4, on_stall="abort")
    quiet_trainer(callbacks=[monitor], max_steps=2).fit(Model(), loader(2))
    assert "in start-up: test_start_up.py:" in log.having("SLOW")[0]
    assert not log.having("STALL")
    wait_until(lambda: not our_threads())


def test_a_parent_that_waits_for_the_ranks_it_has_started_is_not_slow(log):
    monitor = TimeMonitor(stall_seconds=0.2)
    ranks = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    ranks.start()
    monitor.begin_start_up()
    assert our_threads()
    threading.Thread(target=lambda: (wait_until(lambda: not our_threads()), ranks.kill())).start()
    ranks.join()
    assert ranks.exitcode == -9 and log.lines == []


def test_the_rank_is_corrected_once_it_is_known(monkeypatch, log, no_faults):
    monitor = TimeMonitor(stall_seconds=0.1, grace_seconds=0.1)
    monitor.begin_start_up()
    wait_until(lambda: log.having("SLOW: rank 0"))
    monkeypatch.setattr(start_up, "place_at_start_up", lambda: (3, 4))
    wait_until(lambda: log.having("SLOW: rank 3"))
    monitor.end_run()
    wait_until(lambda: not our_threads())


def test_an_exception_that_ends_a_start_up_through_a_hook_is_a_crash(log, no_faults):
    class Model(TinyModel):
        def setup(self, stage):
            wait_until(lambda: log.having("SLOW"))
            start_up._present[0]._run._troubles.watch_for_crashes((), bool)  # As among ranks.
            raise KeyError("weights")

    monitor = TimeMonitor(stall_seconds=0.1, grace_seconds=0.1)
    with pytest.raises(KeyError):
        quiet_trainer(callbacks=[monitor], max_steps=2).fit(Model(), loader(2))
    wait_until(lambda: log.having("in start-up: KeyError: 'weights'") and not our_threads())
