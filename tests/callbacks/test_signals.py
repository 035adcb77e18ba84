import json
import signal

import pytest

from tests.support.forked import run_cases

TERMINATED = -signal.SIGTERM


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("signals")


@pytest.fixture(scope="module")
def outcomes(folder):
    return run_cases("tests.callbacks.signal_cases", folder)


@pytest.mark.parametrize(
    ("case", "status", "state", "percent", "goes_on"),
    [
        ("without_a_handler", TERMINATED, "interrupted", 30, False),
        ("while_the_run_ends", TERMINATED, "interrupted", 30, False),
        ("blocked_in_c", TERMINATED, "interrupted", 30, False),
        ("blocked_after_an_event_loop", TERMINATED, "interrupted", 30, False),
        ("with_a_handler_that_exits", 0, "interrupted", 31, False),
        ("with_a_later_handler_that_stops_the_loop", 0, "interrupted", 31, True),
        ("ctrl_c", -signal.SIGINT, "interrupted", 30, False),
        ("with_a_handler_that_trains_on", 0, "finished", 100, True),
        ("ignored", 0, "finished", 100, True),
        ("with_a_handler_in_c", 0, "finished", 100, True),
        ("with_an_event_loop", 0, "finished", 100, True),
        ("with_a_later_event_loop", 0, "finished", 100, True),
        ("terminating_its_children", 0, "finished", 100, True),
        ("signalled_as_a_whole_job", 0, "finished", 100, True),
        ("after_the_run", TERMINATED, "finished", 100, True),
    ],
)
def test_the_job_reacts_as_without_us(outcomes, folder, case, status, state, percent, goes_on):
    outcome = outcomes[case]
    assert outcome.status == status, outcome.output
    assert bool(outcome.having("after the signal")) == goes_on
    assert outcome.having("SINK") == [f"SINK {state} {percent:.1f}"], outcome.output
    assert outcome.having("training goes on") == outcome.having("CRASH") == []
    assert json.loads((folder / case / "run/progress.json").read_text())["state"] == state
    job = json.loads((folder / case / "run/job.json").read_text())
    assert [attempt["ending"] for attempt in job["attempts"]] == [state]


def test_a_rank_whose_event_loop_hears_the_signals_still_dies_of_sigterm(outcomes):
    outcome = outcomes["blocked_beside_an_event_loop"]
    assert (outcome.status, outcome.having("CRASH")) == (TERMINATED, [])


def test_a_call_that_holds_the_gil_does_not_outlive_sigterm(outcomes):
    assert outcomes["holding_the_gil"].status == -signal.SIGKILL
