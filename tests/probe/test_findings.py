import random
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwatch.probe.findings import link_findings, medians_of_others, slow_ranks
from tests.probe.made_up import links_of, rank_result


def named(findings):
    return [(finding.kind, finding.ranks) for finding in findings]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 9), min_size=2, max_size=9))
def test_a_value_is_never_part_of_its_own_yardstick(values):
    expected = [statistics.median(values[:i] + values[i + 1 :]) for i in range(len(values))]
    assert medians_of_others(values) == expected


def test_one_of_two_ranks_is_named_though_their_shared_median_would_hide_it():
    (finding,) = slow_ranks([rank_result(0), rank_result(1, matmul=[60.0] * 6, host="b")], "cpu")
    assert (finding.kind, finding.ranks, finding.share) == ("matmul", [1], pytest.approx(0.6))
    assert finding.message.startswith("rank 1 on b multiplies matrices at 60% of the others' speed")


def test_slow_memory_is_told_from_slow_arithmetic():
    ranks = [rank_result(0), rank_result(1), rank_result(2, memory=[5.0] * 6)]
    assert named(slow_ranks(ranks, "cpu")) == [("memory", [2])]


def test_gpus_are_held_to_a_narrower_margin_than_cpus():
    ranks = [rank_result(0), rank_result(1, matmul=[80.0] * 6)]
    assert named(slow_ranks(ranks, "cuda")) == [("matmul", [1])]
    assert slow_ranks(ranks, "cpu") == []


def test_one_good_round_clears_a_rank_and_one_lucky_round_accuses_no_other():
    disturbed = rank_result(1, matmul=[30.0] * 5 + [95.0])
    lucky = rank_result(1, matmul=[100.0] * 5 + [300.0])
    assert slow_ranks([rank_result(0), disturbed], "cpu") == []
    assert slow_ranks([rank_result(0), lucky], "cpu") == []


@pytest.mark.parametrize("world_size", [1, 2, 3, 8, 64])
def test_noise_that_comes_and_goes_accuses_no_one_and_hides_no_slow_rank(world_size):
    rng = random.Random(world_size)

    def rounds(speed):
        # Every other round loses up to 70% to a neighbour. A suspect gets 18 rounds.
        return [speed * rng.choice([rng.uniform(0.9, 1), rng.uniform(0.3, 1)]) for _ in range(18)]

    for _ in range(20):
        ranks = [rank_result(rank, rounds(100), rounds(20)) for rank in range(world_size)]
        assert slow_ranks(ranks, "cpu") == []
        ranks.append(rank_result(world_size, rounds(30), rounds(20)))
        assert named(slow_ranks(ranks, "cpu")) == [("matmul", [world_size])]


def test_a_slow_link_is_named_once_for_both_directions():
    hosts = ["a"] * 3
    (finding,) = link_findings(links_of(hosts, lambda *ends: 1 if 1 not in ends else 10), hosts)
    assert (finding.kind, finding.ranks) == ("link", [0, 2])
    assert "between rank 0 on a and rank 2 on a runs at 10%" in finding.message


def test_two_ranks_compare_one_direction_with_the_other():
    hosts = ["a", "b"]
    (finding,) = link_findings(links_of(hosts, lambda src, dst: 0.01 if src else 10), hosts)
    assert "from rank 1 on b to rank 0 on a runs at under 1%" in finding.message


def test_a_link_with_one_good_message_was_only_disturbed():
    hosts = ["a"] * 4
    links = links_of(hosts, lambda src, dst: 10)
    links[0].gb_per_s = 0.5
    assert link_findings(links, hosts) == []


def test_the_network_is_not_blamed_for_being_slower_than_the_inside_of_a_host():
    hosts = ["a"] * 7 + ["b"]
    links = links_of(hosts, lambda src, dst: 200 if hosts[src] == hosts[dst] else 10)
    assert link_findings(links, hosts) == []


@pytest.mark.parametrize(("world_size", "culprit"), [(16, 5), (1024, 700)])
def test_a_bad_network_card_is_one_finding_that_names_its_rank(world_size, culprit):
    hosts = [f"node{rank // 8}" for rank in range(world_size)]

    def speed(src, dst):
        return 200 if hosts[src] == hosts[dst] else 2 if culprit in (src, dst) else 20

    (finding,) = link_findings(links_of(hosts, speed), hosts)
    assert (finding.kind, finding.ranks) == ("rank_links", [culprit])
    assert "to other hosts" in finding.message


@pytest.mark.parametrize("host_count", [1, 2, 4])
def test_hosts_that_are_wired_unevenly_are_healthy_until_a_link_fails(host_count):
    hosts = [f"node{rank // 8}" for rank in range(8 * host_count)]

    def cube_mesh(src, dst):
        return 50 if src ^ dst in (1, 2, 3, 4) else 10

    def broken(src, dst):
        return 1 if {src, dst} == {1, 4} else cube_mesh(src, dst)

    assert link_findings(links_of(hosts, cube_mesh), hosts) == []
    assert named(link_findings(links_of(hosts, broken), hosts)) == [("link", [1, 4])]


def test_one_host_that_is_uneven_among_even_ones_is_at_fault():
    hosts = [f"node{rank // 4}" for rank in range(12)]
    links = links_of(hosts, lambda src, dst: 10 if max(src, dst) < 4 and src ^ dst == 3 else 50)
    assert named(link_findings(links, hosts)) == [("link", [0, 3]), ("link", [1, 2])]
