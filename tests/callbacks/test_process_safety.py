"""Dead mounts, full pipes, forks, secrets, and an abort that spares work."""

import gzip

import pytest

from tests.support.forked import run_cases


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("process")


@pytest.fixture(scope="module")
def jobs(folder):
    return run_cases("tests.callbacks.process_hazards", folder)


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("dead_mount", "TimeoutError: no answer within"),
        ("dead_mount", "VERDICT for steps 7-9"),
        ("server_that_never_connects", "VERDICT for steps 7-9"),
        ("full_pipe", ""),
        ("full_pipe_behind_the_users_handler", ""),
        ("reaps_its_children", "VERDICT for steps 7-9"),
        ("forks_while_a_line_is_written", "a corrupt sample was skipped 4"),
        ("writes_in_a_stall", "no abort while rank 0 shows work: it has written"),
        ("moves_on_in_a_stall", "no abort while rank 0 shows work: its stack moves on"),
        ("compiles_in_a_stall", "no abort while rank 0 shows work: a compiler runs for it"),
        ("writes_while_it_holds_the_gil", "no abort while rank 0 shows work: it has"),
    ],
)
def test_the_job_ends_well(jobs, name, line):
    assert jobs[name].status == 0, jobs[name].output
    assert jobs[name].having("the job went on") and jobs[name].having(line), jobs[name].output


@pytest.mark.parametrize("name", ["sits_in_a_debugger", "holds_the_gil_in_a_section"])
def test_it_is_no_stall(jobs, name):
    assert (jobs[name].status, jobs[name].having("STALL")) == (0, []), jobs[name].output


@pytest.mark.parametrize("name", ["spins", "polls_beside_a_chatty_logger", "full_pipe_in_an_abort"])
def test_a_hang_without_work_is_ended(jobs, name):
    assert jobs[name].status == 86, jobs[name].output


def test_a_password_and_a_token_are_nowhere(jobs, folder):
    job = jobs["password_in_the_url"]
    assert job.status == 0 and job.having('upload("...")'), job.output
    files = [path for path in (folder / "password_in_the_url").rglob("*") if path.is_file()]
    assert {".db", ".csv", ".json", ".jsonl", ".html", ".gz", ".txt"} <= {p.suffix for p in files}
    unpack = {".gz": gzip.decompress}
    assert [p for p in files if b"hunter2" in unpack.get(p.suffix, bytes)(p.read_bytes())] == []
