import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwatch.formats.job import Attempt
from stepwatch.runtime.progress.goodput import goodput_of, job_line


def attempt(began, first, last, start_up=10.0, checkpoints=0, **more):
    """A step is a second of work, and a checkpoint takes two."""
    seconds = {"start-up": start_up, "work": last - first, "checkpoints": 2.0 * checkpoints, **more}
    return Attempt(
        run_id=str(began),
        began=began,
        ended=began + sum(seconds.values()),
        first_step=first,
        last_step=last,
        seconds=seconds,
        checkpoints=checkpoints,
    )


def test_every_second_since_the_first_process_began_has_a_part():
    first = attempt(0, 0, 50, checkpoints=1, data=10, stalls=28)
    goodput = goodput_of([first, attempt(130, 30, 100, checkpoints=2, validation=6)])
    assert goodput.seconds == {
        "work": 100,
        "restarts": 30 + 10,
        "stalls": 28,
        "redone steps": 20 + 4,
        "start-up": 10,
        "checkpoints": 6,
        "data": 6,
        "validation": 6,
    }
    assert (goodput.wall_seconds, goodput.between_attempts_seconds) == (220, 30)
    assert job_line(goodput) == (
        "JOB: 2 attempts, goodput 45%: restarts 18%, stalls 13%, redone steps 11%, start-up 5%, "
        "checkpoints 3%, data 3%, validation 3%; kept 1m40s of work in 3m40s. "
        "A checkpoint every 26 s (24 steps) would lose least"
    )


def test_going_back_to_an_older_checkpoint_loses_what_lies_between():
    goodput = goodput_of([attempt(0, 0, 50), attempt(60, 40, 80), attempt(110, 20, 100)])
    assert (goodput.redone_steps, goodput.seconds["work"]) == (30 + 40, 100)
    assert "No checkpoint was timed, and resuming from one could save up to 35" in job_line(goodput)


def test_a_job_that_saves_as_it_is_ended_needs_no_more_checkpoints():
    goodput = goodput_of([attempt(0, 0, 50, checkpoints=1), attempt(70, 50, 100)])
    assert (goodput.redone_steps, goodput.checkpoint_every_seconds) == (0, None)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(-10, 99), st.floats(0, 1), st.integers(0, 99)), min_size=1))
def test_the_parts_add_up_and_each_step_is_kept_once(story):
    attempts, now, step = [], 0.0, 0
    for gap, kept, steps in story:
        first = int(step * kept)
        attempts.append(attempt(now + gap, first, step := first + steps))
        now = attempts[-1].ended
    goodput = goodput_of(attempts)
    assert goodput.wall_seconds == pytest.approx(now - attempts[0].began, abs=0.01)
    assert goodput.seconds.get("work", 0) == pytest.approx(step, abs=0.01)
