import itertools

import pytest

from stepwatch.runtime.profiling.aftermath import Aftermath
from tests.support.clock import FakeClock

START_UP = [9.0, 0.5]


def run(before, after, on_cuda=True):
    clock, steps = FakeClock(), itertools.count()
    aftermath = Aftermath(3, on_cuda, clock)

    def take(times, disturbed=False):
        for seconds in times:
            clock.advance(seconds)
            if aftermath.is_watching:
                aftermath.mark(next(steps), disturbed)

    take([0.0, *START_UP, *before])
    aftermath.window_began()
    take([5.0] * 7, disturbed=True)
    take(after)
    assert not aftermath.is_watching


def test_steps_that_stay_slower_are_named_once_with_the_remedy(log):
    run([0.1, 0.101, 0.099], [0.115, 0.115, 0.115, 3.0] * 50)

    (line,) = log.warnings
    assert "rank 3 have stayed 15% slower" in line
    assert "CUPTI" in line
    assert "TEARDOWN_CUPTI=1" in line


@pytest.mark.parametrize(
    ("before", "after", "on_cuda"),
    [
        pytest.param([0.1] * 3, [0.104] * 60, True, id="hardly slower"),
        pytest.param([0.1] * 3, [0.13] * 40 + [0.1] * 20, True, id="it passes"),
        pytest.param([0.1] * 3, [0.1, 0.1, 0.4] * 20, True, id="some steps do more"),
        pytest.param([0.08, 0.1, 0.14], [0.12] * 60, True, id="steps varied before"),
        pytest.param([0.005] * 3, [0.1] * 60, True, id="the host ran ahead"),
        pytest.param([0.1] * 2, [0.13] * 60, True, id="too few steps before"),
        pytest.param([0.1] * 3, [0.13] * 60, False, id="no CUDA"),
    ],
)
def test_nothing_else_is_blamed_on_cupti(log, before, after, on_cuda):
    run(before, after, on_cuda)
    assert log.lines == []
