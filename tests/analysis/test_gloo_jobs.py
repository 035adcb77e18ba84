"""Real jobs with one rank delayed, traced by plain torch.profiler: no event names its group."""

from pathlib import Path

import pytest

from stepwatch.analysis.analyze import analyze
from tests.analysis.gloo_job import DELAY, ELEMENTS, STEPS
from tests.support.needs import need_pinned_torch
from tests.support.ranks import run_ranks

PLANTED_US = DELAY * 1e6 * STEPS


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    run_ranks([Path(__file__).with_name("gloo_job.py"), folder], 4, timeout=600)
    return {path.name: analyze(path).windows[0] for path in folder.iterdir()}


def waited(window, waiter, cause, field="wait_us"):
    return sum(getattr(w, field) for w in window.waits if (w.waiter, w.cause) == (waiter, cause))


@pytest.mark.parametrize(
    ("scenario", "late", "victims"),
    [
        ("ddp", 2, [0, 1, 3]),
        ("ddp-without-shapes", 0, [1, 2, 3]),
        ("fsdp", 1, [0, 2, 3]),
        ("chain", 1, [0, 2, 3]),
        ("operations", 0, [1, 2, 3]),
        ("gather", 2, [0]),
        ("ring", 2, [1]),
        ("subgroups", 3, [0, 1, 2]),
        ("pairs-only", 3, [2]),
        ("send-in-pairs", 2, [3]),
    ],
)
def test_the_delayed_rank_is_found(windows, scenario, late, victims):
    if scenario == "fsdp":
        need_pinned_torch("has no FSDP on a CPU")
    window = windows[scenario]
    assert window.straggler.rank == late
    assert "planted" in [each.name for each in window.straggler.doing]
    assert window.verdict.saving_us_per_step > 0.5 * DELAY * 1e6
    for victim in victims:
        assert waited(window, victim, late) > 0.5 * PLANTED_US
    # torch can lose the event of a trace's last collective.
    assert all(rank.matched >= rank.collectives - 1 > 0 for rank in window.ranks)


def test_subgroups_are_told_from_the_world(windows):
    def groups(name):
        return sorted(group.ranks for group in windows[name].groups if group.matched >= STEPS - 1)

    assert groups("subgroups") == [[0, 1], [0, 1, 2, 3], [2, 3]]
    assert [2, 3] in groups("pairs-only")
    assert waited(windows["pairs-only"], 0, 3) == 0


def test_waiting_is_followed_along_a_chain_of_sends(windows):
    window = windows["chain"]
    assert waited(window, 3, 2, "direct_us") > 0.5 * PLANTED_US > waited(window, 3, 2)


@pytest.mark.parametrize(
    ("scenario", "pairs"),
    [("chain", [(0, 1), (1, 2), (2, 3)]), ("send-in-pairs", [(0, 1), (2, 3)])],
)
def test_sends_are_measured_links(windows, scenario, pairs):
    links = [link for link in windows[scenario].links if link.kind == "measured"]
    assert [(link.source, link.target) for link in links] == pairs
    assert all(link.bytes == 4 * ELEMENTS * STEPS and link.gbps > 0 for link in links)


def test_operations_and_their_sizes(windows):
    def sizes(name):
        return {each.operation: each.bytes / each.calls for each in windows[name].operations}

    one = 4 * ELEMENTS
    assert sizes("operations") == {
        "broadcast": one,
        "all_gather": 4 * one,
        "all_to_all": one,
        "reduce": one,
        "barrier": 0,
    }
    layer = 4 * (128 * 128 + 128)
    assert windows["ddp"].operations[0].calls > 2 * STEPS
    need_pinned_torch("has no FSDP on a CPU")
    assert sizes("fsdp") == {"all_gather": layer, "reduce_scatter": layer}
