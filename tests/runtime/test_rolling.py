import random
from collections import deque

import pytest

from stepwatch.runtime.progress.rolling import Pace, mean


def pace_of(durations, history=50):
    pace = Pace(history)
    for seconds in durations:
        pace.add(seconds)
    return pace.seconds


def test_a_mean_covers_its_history_and_is_unknown_before_that():
    rolling = deque(maxlen=3)
    assert mean(rolling) is None
    rolling.extend([1e18, 1, 2, 3])
    assert mean(rolling) == 2


def test_warm_up_is_left_out():
    assert pace_of([]) is None
    assert pace_of([9, 4, 1, 1, 1]) == 1


@pytest.mark.parametrize("before", [5, 100])
def test_one_hang_is_no_change_of_pace(before):
    assert pace_of([1] * before + [500] + [1] * 3) == 1


def test_pauses_that_recur_are_part_of_the_pace():
    assert pace_of(([1] * 99 + [101]) * 50) == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize("later", [0.3, 2, 10])
def test_a_lasting_change_is_followed_within_eight_steps(later):
    assert pace_of([1] * 200 + [later] * 8) == pytest.approx(later)


@pytest.mark.parametrize("seed", range(5))
def test_noise_gives_its_mean(seed):
    chance = random.Random(seed)
    assert pace_of([chance.uniform(0.7, 1.3) for _ in range(500)]) == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("steps", [24, 30, 35, 100])
def test_a_spike_that_has_come_twice_counts_whole(steps):
    assert pace_of((([1] * 11 + [37]) * 9)[:steps]) == pytest.approx(4, rel=0.02)


def test_spikes_that_begin_late_in_a_run_count_and_fade_once_they_stop():
    durations = [1] * 5000 + ([1] * 11 + [37]) * 40
    assert pace_of(durations) == pytest.approx(4, rel=0.02)
    assert pace_of(durations + [1] * 20_000) < 1.1


def test_one_early_hiccup_does_not_count_and_recurring_ones_do():
    assert pace_of([1] * 9 + [4] + [1] * 9) == 1
    assert pace_of([1, 1, 1, 4] * 5) == 1.75
