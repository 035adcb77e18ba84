"""What is measured, and when."""

from itertools import combinations

import pytest

from stepwatch.probe.job import Seat, take_turns
from stepwatch.probe.sizes import MOST_LINK_ROUNDS, doubling, link_rounds


def test_sizes_double_up_to_the_largest():
    assert doubling(4, 40) == [4, 8, 16, 32]
    assert doubling(4, 1) == [4]


@pytest.mark.parametrize("world_size", range(2, 17))
def test_a_small_job_measures_every_pair_once(world_size):
    pairs = [pair for pairs in link_rounds(world_size) for pair in pairs]
    assert sorted(pairs) == list(combinations(range(world_size), 2))


@pytest.mark.parametrize("world_size", [3, 17, 100, 1024, 1025])
def test_rounds_are_few_use_no_rank_twice_and_connect_the_job(world_size):
    rounds = link_rounds(world_size)
    assert len(rounds) <= MOST_LINK_ROUNDS
    reached = {0}
    for pairs in rounds:
        assert len({rank for pair in pairs for rank in pair}) == 2 * len(pairs)
        reached |= {high for low, high in pairs if low in reached}
    assert reached == set(range(world_size))


def test_ranks_take_turns_only_where_they_outnumber_the_cores():
    crowded = [Seat("a", frozenset({0, 1}), threads=1)] * 3
    pinned = [Seat("b", frozenset({core}), threads=1) for core in range(3)]
    threaded = [Seat("c", frozenset(range(8)), threads=8)] * 2
    assert take_turns(crowded + pinned + threaded) == [0, 1, 0, 0, 0, 0, 0, 1]
