import functools
import inspect
from contextlib import ExitStack
from types import SimpleNamespace

from stepwatch.runtime.pytorch.stand_ins import around_calls


def depth():
    return len(inspect.stack(0))


def wrapped(owner, calls):
    undo = ExitStack()
    around_calls(undo, owner, "call", lambda: calls.append(undo), lambda: None)
    return undo


def test_runs_that_always_overlap_leave_no_growing_chain():
    """As a sweep's do on two threads."""
    owner, calls = SimpleNamespace(call=depth), []
    earlier = wrapped(owner, calls)
    with_one = owner.call()
    for _ in range(5):
        later = wrapped(owner, calls)
        earlier.close()
        earlier = later
    calls.clear()
    assert (owner.call(), calls) == (with_one, [later])
    later.close()
    assert owner.call is depth


def test_a_wrapper_that_the_job_adds_during_a_run_outlives_it():
    owner, calls = SimpleNamespace(call=lambda: 1), []
    with wrapped(owner, calls):
        ours = owner.call
        owner.call = functools.wraps(ours)(lambda: ours() + 1)
    assert (owner.call(), calls) == (2, [])
