"""The known ways in which torch.profiler kills a process, each tried through our callbacks."""

import signal

import pytest

from tests.callbacks.profiling import analysis, names, recorded_steps, traces
from tests.support.ranks import run_python

BOTH, SECOND, PART = [[3, 4], [8, 9]], [[8, 9]], [[3]]
TAKEN = "no trace of steps 3-4 on rank 0: another profiler ran during it"
BUSY = "no trace of steps 3-4 on rank 0: another profiler is running"
HUGE = "ends early on rank 0: step 4 took the window past max_events=5000; keeping step 3"
PARTIAL = "keeping step 3, as partial"


@pytest.fixture(scope="module")
def hazards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hazards")
    run_python(["-m", "tests.callbacks.profiler_hazards"], cwd=folder, timeout=600)
    return folder


def outcome(folder):
    return int((folder / "status").read_text()), (folder / "log").read_text()


@pytest.mark.parametrize(
    ("name", "steps", "line"),
    [
        ("stopped_twice", PART, PARTIAL),
        ("nested_while_recording", SECOND, TAKEN),
        ("nested_in_the_last_step", SECOND, TAKEN),
        ("nested_in_warm_up", SECOND, TAKEN),
        ("theirs_begins_in_our_warm_up", SECOND, TAKEN),
        ("theirs_outlasts_our_window", SECOND, TAKEN),
        ("theirs_on_another_thread", SECOND, TAKEN),
        ("an_autograd_profiler_outlasts_our_window", SECOND, TAKEN),
        ("theirs_warms_up_past_our_window", [], TAKEN),
        ("theirs_with_stacks_in_ours_with_stacks", SECOND, TAKEN),
        ("theirs_waits_through_our_window", SECOND, TAKEN),
        ("annotation_ends_in_the_next_window", BOTH, "trace of steps 8-9"),
        ("annotation_ends_in_their_profile", [[3, 4]], "another profiler ran during it"),
        ("huge_step", [[3], [8, 9]], HUGE),
        ("huge_step_on_a_thread", [[3], [8, 9]], HUGE),
        ("exit_while_a_daemon_thread_records", [], "the job went on"),
        ("exit_while_an_ended_thread_frees_its_state", BOTH, "trace of steps 8-9"),
        ("forked_children_exit", BOTH, "trace of steps 8-9"),
        ("inside_theirs", [], BUSY),
        ("inside_their_warm_up", [], BUSY),
        ("two_of_ours", BOTH, BUSY),
        ("stepped_from_another_thread", PART, "ignores steps from a thread"),
        ("exit_while_recording", PART, "VERDICT"),
        ("exit_in_warm_up", [], "the run ended at step 1"),
        ("thread_ends_while_recording", PART, PARTIAL),
        ("exception_without_a_hook", PART, PARTIAL),
        ("our_threads_sleep_from_one_window_into_the_next", BOTH, "trace of steps 8-9"),
        ("compiled", BOTH, "trace of steps 8-9"),
    ],
)
def test_the_job_survives(hazards, name, steps, line):
    status, log = outcome(hazards / name)

    assert status == 0, log
    assert "the job went on" in log
    assert log.count(line) == 1, log
    assert "training goes on" not in log
    assert recorded_steps(hazards / name) == steps


@pytest.mark.parametrize(
    ("name", "steps", "cause"),
    [
        ("handler_raises", BOTH, "on_trace_ready failed (ZeroDivisionError"),
        ("full_disk", [], "is that disk full"),
        ("unwritable_run_folder", [], "Not a directory"),
        ("unwritable_scratch", [], "Not a directory"),
    ],
)
def test_a_fault_costs_one_warning_that_names_its_cause(hazards, name, steps, cause):
    status, log = outcome(hazards / name)

    assert status == 0, log
    assert "the job went on" in log
    assert log.count(cause) == 1, log
    assert recorded_steps(hazards / name) == steps


def test_any_profiler_of_the_jobs_works_at_any_moment_and_on_any_thread(hazards):
    status, log = outcome(hazards / "every_profiler_at_every_moment")

    assert status == 0, log
    assert "training goes on" not in log


def test_the_verdict_needs_no_run_folder(hazards):
    assert "VERDICT for steps 8-9" in outcome(hazards / "unwritable_run_folder")[1]


@pytest.mark.parametrize("name", ["uncaught_exception", "ctrl_c"])
def test_an_error_in_mid_window_keeps_the_finished_steps(hazards, name):
    status, log = outcome(hazards / name)

    # Python forgets the Ctrl-C, and exits with 1, if an exit handler imports certain modules.
    assert status in (1, -signal.SIGINT), log
    (trace,) = traces(hazards / name)
    assert names(trace, "ProfilerStep") == ["ProfilerStep#3"]
    assert trace["stepwatch"]["partial"] is True


def test_a_window_open_at_exit_is_still_analysed(hazards):
    assert analysis(hazards / "exit_while_recording")["windows"][0]["steps"] == [3]
