"""The quick rows of the fault matrix: real faults in a real three-rank job."""

import pytest

from tests.faults.results import QUICK, run_job
from tests.faults.traps import BY_NAME


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_job([BY_NAME[name] for name in QUICK], tmp_path_factory.mktemp("faults"))


@pytest.mark.parametrize("name", QUICK)
def test_the_verdict_is_right(results, name):
    result = results[name]
    assert result.is_right, "\n".join([*result.logs, f"exit statuses: {result.statuses}"])
    assert not any("training goes on" in log for log in result.logs), result.logs


def test_the_culprits_stack_follows_and_the_job_recovers(results):
    first_log = results["data"].logs[0]
    assert "in __getitem__\n      self.trap.at(place, index // self.stride)()" in first_log
    assert "ranks 0, 2 wait in " in first_log
    # The hang ends with its verdict, which can be before the last rank has raised its own alert.
    alerted = [log for log in results["data"].logs if "STALL on rank" in log]
    assert alerted
    assert all("RECOVERED after" in log.rpartition("STALL on rank")[2] for log in alerted)


def test_the_report_has_every_ranks_stack_and_last_collective(results):
    report = results["data"].report
    assert [stack.ranks for stack in report.stacks if stack.thread == "training"] == [(1,), (0, 2)]
    assert [rank.collective.finished for rank in report.ranks] == [False, True, False]


def test_a_call_that_holds_the_gil_still_gets_its_stack_into_its_own_log(results):
    own_log = results["GIL"].logs[1]
    assert "in a call that holds the GIL" in own_log
    assert "in forward" in own_log.partition("Thread")[2]
