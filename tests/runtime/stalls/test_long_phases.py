"""Rare phases, deadlocks and timeouts in a real job of two ranks."""

import re

import pytest

from tests.support.ranks import run_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    arguments = ["-m", "tests.runtime.stalls.long_phases_job"]
    return run_ranks(arguments, cwd=tmp_path_factory.mktemp("long"), check=False)


def logs(ranks, scenario):
    return [rank.output.split(f"=== {scenario}\n")[1].split("=== ")[0] for rank in ranks]


def test_a_slow_checkpoint_gets_a_line_from_its_rank_and_pages_no_one(ranks):
    waiter, saver = logs(ranks, "slow_checkpoint")
    assert re.search(
        r"SLOW: rank 1, \S+ s in checkpoint \(usual .*: long_phases_job.py:\d+ in each", saver
    )
    assert "SLOW" not in waiter and "alerts: []" in waiter
    assert "STALL" not in waiter + saver and "a full dump" not in waiter + saver


def test_a_section_has_its_own_limit_also_for_those_that_wait(ranks):
    text = "".join(logs(ranks, "section_with_a_limit"))
    assert "STALL" not in text and "SLOW" not in text
    assert re.search(r"sections: upload 4\.\d s", text)


def test_the_verdict_comes_before_the_collectives_timeout(ranks):
    before, _, _ = logs(ranks, "short_timeout")[0].partition("the collective timed out")
    assert "its collective times out in" in before
    assert "STALL culprit: rank 1, in checkpoint at step 6: long_phases_job.py" in before


def test_a_deadlock_in_a_rare_phase_is_a_stall_and_is_aborted(ranks):
    assert [rank.status for rank in ranks] == [86, 86]
    first = logs(ranks, "deadlock_in_a_checkpoint")[0]
    assert re.search(r"STALL on rank 0: \d\.\d s in checkpoint", first)
    assert "the calls of ranks 0-1 do not match, and nothing shows who diverged" in first
    assert "a full dump" in first
