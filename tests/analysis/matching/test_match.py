"""Generated jobs whose truth is known, with clock skew, lost events and shuffled files."""

import json
import random
from collections import Counter, defaultdict

import pytest

from stepwatch import analyze
from stepwatch.analysis.analyze import analyze_summaries
from stepwatch.analysis.call_table import Call, CallTable, Transfer
from stepwatch.analysis.matching.match import match
from stepwatch.analysis.readers.reader import summarize
from stepwatch.analysis.summary import RankSummary, StepSpan
from tests.analysis.synthetic import (
    STYLES,
    Job,
    data_parallel,
    pipeline,
    tensor_and_data_parallel,
    window_of,
)


def found_and_true(job, paths):
    """The collectives as sets of (rank, place in its trace): those matched, and the real ones."""
    matching = match([summarize(path) for path in paths])
    found, true = defaultdict(set), defaultdict(set)
    for rank, rows in matching.calls.of_rank.items():
        for place, (row, call) in enumerate(zip(rows, job.written[rank], strict=True)):
            found[matching.collective[row]].add((rank, place))
            true[call.identity].add((rank, place))
    return set(map(frozenset, found.values())), set(map(frozenset, true.values()))


def random_job(style, seed):
    chance = random.Random(seed)
    builders = [data_parallel, pipeline, tensor_and_data_parallel]
    if style == "nccl-2022":  # Equal groups in lockstep leave no mark in such a trace.
        builders.pop()
    size = chance.choice([4, 6, 8])
    delays = {chance.randrange(size): chance.uniform(0, 20_000)}
    job = builders[seed % len(builders)](
        world_size=size, steps=4, delays=delays, style=style, seed=seed, noise=0.1, jitter=4
    )
    reach = chance.choice([300, 30_000, 5e6, 7.2e9])
    return job, {rank: chance.uniform(-reach, reach) for rank in job.world}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("style", STYLES)
def test_skew_and_file_order_change_nothing(style, seed, tmp_path):
    job, skew = random_job(style, seed)
    window = window_of(job, tmp_path, skew=skew, shuffle=True)
    assert window.warnings == []
    for rank in window.ranks:
        assert rank.matched == rank.collectives == len(job.calls[rank.rank])
        slack = 10 * rank.collectives
        assert rank.wait_us == pytest.approx(job.wait_us[rank.rank], abs=slack)
        assert rank.transfer_us == pytest.approx(job.transfer_us[rank.rank], abs=slack)
        offset = skew[rank.rank] - skew[0]
        below_jitter = style == "gloo" and abs(offset) < 1000 and rank.clock_offset_us == 0
        assert below_jitter or rank.clock_offset_us == pytest.approx(offset, abs=25)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("style", STYLES)
def test_lost_events_cost_only_themselves(style, seed, tmp_path):
    job, skew = random_job(style, seed)
    found, true = found_and_true(job, job.write(tmp_path, skew=skew, drop=0.1, shuffle=True))
    assert found == true


@pytest.mark.parametrize("style", STYLES)
def test_equal_counts_by_chance_are_not_paired_by_position(style, tmp_path):
    job = data_parallel(2, style=style, noise=0.1)
    paths = job.write(tmp_path, drop=lambda rank, call: call.identity == (1, 9)[rank])
    found, true = found_and_true(job, paths)
    assert found == true
    assert Counter(map(len, found)) == {2: 7, 1: 2}


def test_steps_that_repeat_exactly_do_not_shift_the_clock_by_a_step(tmp_path):
    job = data_parallel(2, steps=6, buckets=1, style="nccl-2022")
    paths = job.write(
        tmp_path, skew={1: 40_000}, drop=lambda rank, call: call.identity == (1, 6)[rank]
    )
    found, true = found_and_true(job, paths)
    assert found == true


def test_ranks_on_one_host_share_one_offset(tmp_path):
    job = data_parallel(8, style="nccl-2024", noise=0.1, jitter=4)
    skew = dict.fromkeys(range(4, 8), -250_000)
    window = window_of(job, tmp_path, skew=skew, host=lambda rank: f"node{rank // 4}")
    offsets = [rank.clock_offset_us for rank in window.ranks]
    assert offsets[:4] == [0] * 4
    assert len(set(offsets[4:])) == 1
    assert offsets[4] == pytest.approx(-250_000, abs=5)


def test_collectives_overrule_equal_host_names(tmp_path):
    job = data_parallel(2, style="gloo", noise=0.1)
    window = window_of(job, tmp_path, skew={1: 9e6}, host=lambda _: "localhost")
    assert [rank.matched for rank in window.ranks] == [9, 9]
    assert "check that the traces come from one run" in window.warnings[0]


@pytest.mark.parametrize("style", ["gloo", "nccl-2022"])
def test_groups_that_no_event_names_are_inferred(style, tmp_path):
    job = Job(4, style, noise=0.2)
    for _ in range(4):
        with job.step():
            job.work(3000, extra={3: 8000})
            job.collective(ranks=(0, 1))
            job.collective(ranks=(2, 3))
            job.work(500)
            job.collective()
    job.groups[0, 2] = job.groups[1, 3] = 9  # Never used, so threads don't settle it.
    window = window_of(job, tmp_path, skew={2: 1e6, 3: 1e6})
    assert {(tuple(group.ranks), group.matched) for group in window.groups} == {
        ((0, 1), 4),
        ((2, 3), 4),
        ((0, 1, 2, 3), 4),
    }
    assert window.straggler.rank == 3


@pytest.mark.parametrize("style", ["nccl", "gloo"])
def test_a_sender_that_leaves_early_is_not_the_transfer(style, tmp_path):
    job = Job(3, style)
    for _ in range(3):
        with job.step():
            job.work(1000, extra={1: 5000})
            for _ in range(2):
                job.send(0, 1, transfer=800, eager=True)
            job.collective()
    found, true = found_and_true(job, job.write(tmp_path, skew={1: 70_000}))
    assert found == true
    window = window_of(job, tmp_path, skew={1: 70_000})
    sends = next(each for each in window.operations if each.operation == "send_recv")
    assert (sends.matched, sends.transfer_us, sends.wait_us) == (6, pytest.approx(4800), 0)


def summary(rank, calls, world_size=2, **fields):
    steps, calls = [StepSpan(1, 0.0, 20_000.0)], CallTable.of(calls)
    return RankSummary(
        rank=rank, world_size=world_size, collectives=calls, steps=steps, duration=2e4, **fields
    )


def only_window(*summaries):
    (window,) = analyze_summaries(summaries).windows
    return window


def test_a_root_that_leaves_early_is_not_the_transfer():
    times = [(1000, 1020), (100, 1500), (9000, 9500)]
    window = only_window(
        *(summary(r, [Call("broadcast", *t, step=1)], 3, host="a") for r, t in enumerate(times))
    )
    assert [rank.wait_us for rank in window.ranks] == [0, 900, 0]
    assert window.collectives[0].transfer_us == 500


def test_workers_that_finish_out_of_order_are_matched_in_order_of_issue():
    def calls(*times):
        return [Call("all_reduce", *each, bytes=8, backend="gloo") for each in times]

    first = summary(0, calls((100, 5000), (200, 4000), (9000, 9500)), host="a")
    second = summary(1, calls((3000, 4000), (3500, 5000)), host="a")
    assert match([first, second]).collective.tolist() == [0, 1, 2, 0, 1]


def test_sequence_numbers_that_ran_apart_are_not_believed():
    def calls(first):
        return [
            Call(name, at * 2000, at * 2000 + 500, group="0", sequence=first + at)
            for at, name in enumerate(["all_reduce", "barrier"] * 2)
        ]

    summaries = [summary(rank, calls(rank), groups={"0": (0, 1)}) for rank in (0, 1)]
    assert match(summaries).collective.tolist() == [0, 1, 2, 3] * 2


def test_split_groups_that_share_a_name_stay_apart():
    window = only_window(
        *(
            summary(
                rank,
                [Call("all_reduce", 100 * rank, 1000, group="3", sequence=1)],
                4,
                groups={"3": (0, 1) if rank < 2 else (2, 3)},
            )
            for rank in range(4)
        )
    )
    assert [rank.wait_us for rank in window.ranks] == [100, 0, 100, 0]
    assert len({group.name for group in window.groups}) == 2


def test_a_kernel_without_its_launch_joins_by_time():
    whole = [Call("all_reduce", at, at + 900, at, bytes=at) for at in (1000, 4000, 8000)]
    edge = [Call("send_recv", 1700, 1900), *whole[1:]]
    window = only_window(summary(0, whole), summary(1, edge))
    assert [(rank.matched, rank.wait_us) for rank in window.ranks] == [(3, 700), (3, 0)]
    assert [each.operation for each in window.operations] == ["all_reduce"]


def test_a_call_that_the_trace_cut_short_is_no_transfer():
    calls = [Call("all_reduce", 1000, 2000), Call("all_reduce", 3000, 4000)]
    cut = [calls[0], Call("all_reduce", 3000, 3010, finished=False)]
    window = only_window(summary(0, calls), summary(1, cut))
    assert [(rank.matched, rank.wait_us) for rank in window.ranks] == [(1, 0), (1, 0)]


def test_batches_that_pass_data_round_a_ring_are_one_exchange():
    def batches(rank):
        parts = Transfer("send", (rank + 1) % 3, 10**6), Transfer("recv", (rank - 1) % 3, 10**6)
        late = 3000 * (rank == 2)
        return [
            Call("send_recv", at + late, at + 3500, at, 1, 2 * 10**6, transfers=parts)
            for at in (1000, 6000, 11_000)
        ]

    window = only_window(*(summary(rank, batches(rank), 3) for rank in range(3)))
    assert [rank.wait_us for rank in window.ranks] == [9000, 9000, 0]
    assert [(link.source, link.target, link.bytes, link.gbps) for link in window.links] == [
        (rank, (rank + 1) % 3, 3 * 10**6, 2.0) for rank in range(3)
    ]


def test_sends_without_peers_are_paired_by_time(tmp_path):
    job = pipeline(style="gloo", noise=0.2)
    paths = job.write(tmp_path, host=lambda _: "a")
    for path in paths:
        trace = json.loads(path.read_text())
        for event in trace["traceEvents"]:
            event["args"] = {}
        path.write_text(json.dumps(trace))
    found, true = found_and_true(job, paths)
    assert found == true


def test_a_gloo_send_that_is_timed_only_after_its_message_arrived_still_matches(tmp_path):
    job = Job(2, "gloo")
    for _ in range(3):
        with job.step():
            job.work(100, extra={0: 50_000})
            job.send(0, 1, transfer=50)
    sender = job.write(tmp_path, host=lambda rank: "node")[0]
    trace = json.loads(sender.read_text())
    for event in trace["traceEvents"]:  # The sender lost its CPU for 9 ms inside each call.
        if event["name"] in ("c10d::send", "gloo:send"):
            event["dur" if event["name"] == "c10d::send" else "ts"] += 9000
    sender.write_text(json.dumps(trace))
    (window,) = analyze(tmp_path).windows
    assert [rank.matched for rank in window.ranks] == [3, 3]


@pytest.mark.parametrize("seed", range(10))
def test_the_jitter_of_gloos_calls_is_not_taken_for_a_clock_offset(seed, tmp_path):
    job = Job(3, "gloo", seed, jitter=800)
    for _ in range(4):
        with job.step():
            job.work(1000, extra={1: 50_000})
            job.collective()
    assert [rank.clock_offset_us for rank in window_of(job, tmp_path).ranks] == [0, 0, 0]


def grid_of_equal_calls():
    """Pairs, and then the pairs across them, reduce equal buffers on gloo. Rank 3 is late."""
    job = Job(4, "gloo", jitter=80)
    for _ in range(6):
        with job.step():
            job.work(10_000, extra={3: 40_000})
            for ranks in ((0, 1), (2, 3)):
                job.collective(ranks=ranks)
            job.work(5000)
            for ranks in ((0, 2), (1, 3)):
                job.collective(ranks=ranks)
    return job


def test_equal_calls_of_other_groups_make_no_clock_offset(tmp_path):
    window = window_of(grid_of_equal_calls(), tmp_path, host=lambda rank: f"node{rank // 2}")
    assert [rank.clock_offset_us for rank in window.ranks] == [0] * 4
    assert window.straggler.rank == 3


def test_a_long_wait_for_a_missing_rank_joins_no_other_group(tmp_path):
    paths = grid_of_equal_calls().write(tmp_path, ranks=[0, 1, 2], host=lambda rank: "node")
    (window,) = analyze(paths).windows
    assert [group.ranks for group in window.groups if group.matched] == [[0, 1], [0, 2]]


def test_a_receive_that_is_waited_for_behind_a_send_ends_with_its_message(tmp_path):
    job = Job(3, "gloo")
    with job.step():
        job.send(0, 1, transfer=50)
        job.work(40_000, ranks=[2])
        job.send(1, 2, transfer=50)
    receive, send = job.calls[1]
    job.calls[1][0] = receive._replace(end=send.end + 2)
    window = window_of(job, tmp_path, host=lambda rank: "node")
    assert window.ranks[1].transfer_us < 500
    assert window.ranks[1].wait_us == pytest.approx(40_000, abs=500)


def test_waiting_for_a_rank_that_lost_its_events_is_not_blamed_on_the_network(tmp_path):
    job = data_parallel(4, delays={2: 60_000}, buckets=1)
    window = window_of(job, tmp_path, drop=lambda rank, call: rank == 2)
    assert window.verdict.kind == "unknown"
    assert window.verdict.headline.endswith("events are missing on rank 2")
