"""The figures of a window, on jobs simple enough to work out by hand."""

import json

import numpy as np
import pytest

from stepwatch.analysis.analyze import analyze_summaries
from stepwatch.analysis.call_table import Call, CallTable
from stepwatch.analysis.summary import RankSummary, StepSpan
from tests.analysis.synthetic import (
    LOADER,
    Job,
    data_parallel,
    pipeline,
    tensor_and_data_parallel,
    window_of,
)


def test_concurrent_collectives_and_overlap_count_once():
    def rank(number, *times):
        return RankSummary(
            rank=number,
            steps=[StepSpan(3, 0.0, 1000.0)],
            collectives=CallTable.of(
                Call("all_reduce", *t, step=3, bytes=at) for at, t in enumerate(times)
            ),
            compute=np.array([[0.0, 200.0], [650.0, 750.0]]),
            compute_source="kernels",
        )

    summaries = [rank(0, (100, 600), (300, 700)), rank(1, (500, 600), (620, 700))]
    (window,) = analyze_summaries(summaries).windows
    first = window.ranks[0]
    assert (first.comm_us, first.transfer_us, first.wait_us) == (600, 180, 420)
    assert (first.compute_us, first.overlap_us, first.overlap_pct) == (300, 150, 25)
    assert (first.exposed_us, first.exposed_transfer_us, first.exposed_wait_us) == (450, 130, 320)
    assert (first.idle_us, first.duration_us) == (250, 1000)
    assert [(each.waiter, each.cause, each.wait_us) for each in window.waits] == [(0, 1, 420)]


def test_what_was_not_measured_is_none():
    (window,) = analyze_summaries([RankSummary(rank=0, world_size=2, duration=5.0)]).windows
    (rank,) = window.ranks
    assert [rank.wait_us, rank.transfer_us, rank.compute_us, rank.overlap_pct] == [None] * 4
    assert window.verdict.kind == "unknown"


def test_unrecognised_communication_is_never_called_none():
    summary = RankSummary(rank=0, duration=5.0, unrecognised="7 kernels look like communication")
    (window,) = analyze_summaries([summary]).windows
    assert window.verdict.headline == "communication could not be measured"
    assert window.warnings == ["rank 0: 7 kernels look like communication"]


def test_steps_ranks_and_the_wait_matrix_add_up(tmp_path):
    window = window_of(tensor_and_data_parallel(delays={3: 4000}, noise=0.1), tmp_path)
    assert window.steps == [5, 6, 7]
    for rank in window.ranks:
        steps = [each for each in window.rank_steps if each.rank == rank.rank]
        for field in ("collectives", "comm_us", "wait_us", "transfer_us", "compute_us", "idle_us"):
            assert sum(getattr(each, field) for each in steps) == pytest.approx(
                getattr(rank, field)
            )
        assert rank.compute_us + rank.exposed_us + rank.idle_us == pytest.approx(rank.duration_us)
        row = [each for each in window.waits if each.waiter == rank.rank]
        assert sum(each.wait_us for each in row) == pytest.approx(rank.wait_us, abs=0.1)
        assert sum(each.direct_us for each in row) == pytest.approx(rank.wait_us, abs=0.1)


def test_a_rank_that_is_late_from_waiting_is_not_the_cause(tmp_path):
    job = Job(4)
    for _ in range(3):
        with job.step():
            job.work(1000, extra={3: 9000})
            job.collective(ranks=(2, 3))
            job.collective(ranks=(1, 2))
            job.work(1000, extra={1: 2000})
            job.collective(ranks=(0, 1))
            job.collective()
    window = window_of(job, tmp_path)
    first = {each.cause: each for each in window.waits if each.waiter == 0}
    assert (first[3].wait_us, first[3].direct_us) == (pytest.approx(27_000, rel=0.05), 0)
    assert first[1].direct_us > 33_000
    assert first[1].wait_us < 9000
    assert window.straggler.rank == 3


@pytest.mark.parametrize("style", ["nccl", "nccl-2022"])
@pytest.mark.parametrize(
    ("operation", "size", "bus"),
    [
        ("all_reduce", 10**6, 1.5),
        ("all_gather", 4 * 10**6, 0.75),
        ("reduce_scatter", 10**6, 0.75),
        ("all_to_all", 10**6, 0.75),
        ("broadcast", 10**6, 1.0),
    ],
)
def test_bandwidths_follow_nccl_tests(operation, size, bus, style, tmp_path):
    job = Job(4, style)
    for _ in range(2):
        with job.step():
            job.work(1000, extra={1: 3000})
            job.collective(operation, elements=250_000, transfer=500)
    window = window_of(job, tmp_path)
    (row,), (group,) = window.operations, window.groups
    assert (row.operation, row.calls, row.bytes, group.late_rank) == (operation, 2, 2 * size, 1)
    for each in (row, group, *window.collectives):
        assert each.algorithm_gbps == pytest.approx(size / 500e3)
        assert each.bus_gbps == pytest.approx(bus * size / 500e3)
    assert {link.kind for link in window.links} == {"modelled"}
    assert len(window.links) == (12 if operation == "all_to_all" else 4)
    moved = 3 * size if operation == "broadcast" else 4 * bus * size
    assert sum(link.bytes for link in window.links) == 2 * moved


def test_an_operations_time_is_its_wait_and_its_transfer_even_if_the_sender_leaves_early(tmp_path):
    job = Job(2)
    for _ in range(3):
        with job.step():
            job.work(1000, extra={0: 2000})
            job.send(0, 1, transfer=9000, eager=True)
            job.collective()
    window = window_of(job, tmp_path)
    sent = next(row for row in window.operations if row.operation == "send_recv")
    assert (sent.transfer_us, sent.wait_us, sent.comm_us) == pytest.approx((27e3, 3e3, 30e3))
    for row in (*window.operations, *window.groups):
        assert row.comm_us == pytest.approx(row.transfer_us + row.wait_us)


def test_small_messages_give_a_link_no_bandwidth_and_spoil_none(tmp_path):
    job = Job(3)
    for _ in range(3):
        with job.step():
            job.work(1000)
            job.send(0, 1, elements=250_000, transfer=500)
            for pair in ((0, 1), (1, 2)):
                job.send(*pair, elements=2000, transfer=400)
            job.collective(elements=2000)
    links = {(x.kind, x.source, x.target): x.gbps for x in window_of(job, tmp_path).links}
    assert links.pop(("measured", 0, 1)) == pytest.approx(2.0)
    assert list(links.values()) == [None] * 4


@pytest.mark.parametrize(("size", "traced", "timed"), [(2, [0], []), (4, [0, 1], [(0, 1)])])
def test_only_a_link_between_two_traces_has_a_bandwidth(size, traced, timed, tmp_path):
    links = window_of(data_parallel(size), tmp_path, ranks=traced).links
    assert len(links) == size
    assert [(link.source, link.target) for link in links if link.gbps] == timed


def test_a_slow_link_is_flagged(tmp_path):
    window = window_of(pipeline(slow_link=(1, 2), noise=0.02), tmp_path)
    links = {(link.source, link.target): link for link in window.links}
    assert [pair for pair, link in links.items() if link.slow] == [(1, 2)]
    assert (links[1, 2].kind, links[1, 2].bytes) == ("measured", 12 * 2**20)
    assert links[1, 2].gbps == pytest.approx(2**20 / 4000e3, rel=0.001)
    assert window.verdict.headline == "the link from rank 1 to rank 2 is slow"


@pytest.mark.parametrize(("hosts", "slow"), [("aabbcc", [[2, 3]]), ("aabcdd", [])])
def test_a_slow_group_is_flagged_beside_its_equals_only(hosts, slow, tmp_path):
    job = Job(6)
    for _ in range(3):
        with job.step():
            job.work(5000)
            for first in (0, 2, 4):
                job.collective(ranks=(first, first + 1), transfer=3000 if first == 2 else 400)
            job.collective()
    window = window_of(job, tmp_path, host=hosts.__getitem__)
    assert [group.ranks for group in window.groups if group.slow] == slow
    assert (window.verdict.kind == "slow_link") == bool(slow)


@pytest.mark.parametrize("style", ["nccl", "gloo"])
@pytest.mark.parametrize(
    ("loading", "transfer", "kind", "tip"),
    [
        (100, 400, "healthy", ""),
        (100, 9000, "communication", "no_sync"),
        (9000, 400, "idle", "num_workers"),
    ],
)
def test_verdicts_without_a_straggler(loading, transfer, kind, tip, style, tmp_path):
    job = Job(2, style)
    for _ in range(3):
        with job.step():
            job.work(loading, LOADER)
            job.work(10_000)
            job.collective(transfer=transfer)
    verdict = window_of(job, tmp_path).verdict
    assert verdict.kind == kind
    assert tip in " ".join(verdict.advice)
    assert verdict.saving_us_per_step == (None if kind == "healthy" else pytest.approx(9000, 0.02))


def test_a_missing_event_step_and_rank_are_each_reported(tmp_path):
    job = data_parallel(5, delays={1: 8000})
    job.steps[3].pop()
    lost = {(2, 1), (3, 7), (3, 8), (3, 9)}
    window = window_of(job, tmp_path, ranks=range(4), drop=lambda r, c: (r, c.identity) in lost)
    assert window.warnings == [
        "no trace of rank 4: transfer is an upper bound, and waiting a lower bound",
        "step 7 missing on rank 3",
        "events are missing on ranks 2-3 for 4 of 9 matched collectives: "
        "their transfer is an upper bound",
    ]
    assert [rank.matched for rank in window.ranks] == [9, 9, 8, 6]
    assert window.ranks[0].wait_us == pytest.approx(job.wait_us[0])
    assert (window.straggler.rank, window.missing_ranks) == (1, [4])


def test_the_timeline_and_the_shifts_are_on_one_clock(tmp_path):
    job = data_parallel(3, delays={1: 6000}, buckets=1)
    window = window_of(job, tmp_path, skew={0: 5e6, 2: -3e4})
    bars = [{span.kind: span for span in lane.spans} for lane in window.timeline.lanes]
    assert len({lane["transfer"].start_us for lane in bars}) == 1
    assert [lane["wait"].duration_us if "wait" in lane else 0 for lane in bars] == [6000, 0, 6000]
    assert (bars[1]["host"].name, bars[1]["host"].duration_us) == ("data", 7000)
    for rank in window.ranks:
        with open(rank.source) as file:
            events = json.load(file)["traceEvents"]
        assert min(event["ts"] for event in events) + rank.shift_us == pytest.approx(0, abs=0.01)


def test_a_large_job_keeps_sparse_matrices_and_a_bounded_timeline(tmp_path):
    job = Job(128, noise=0.05)
    for _ in range(3):
        with job.step():
            job.work(1000, extra={77: 9000})
            for _ in range(6):
                job.work(1000)
                job.collective("all_to_all")
    window = window_of(job, tmp_path)
    assert window.straggler.rank == 77
    assert len(window.waits) <= 8 * 128 >= len(window.links)
    assert 77 in [lane.rank for lane in window.timeline.lanes]
    assert window.timeline.ranks_left_out >= 96
