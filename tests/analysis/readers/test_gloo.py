import random

import pytest

from stepwatch.analysis.readers.reader import summarize
from tests.analysis.readers.traces import annotation, job, operator, read, tensor
from tests.support.needs import need_pinned_torch
from tests.support.ranks import run_python

WORLD = {"0": [0, 1, 2, 3]}
TWO_GROUPS = {**WORLD, "1": [1, 3]}


def call(start, elements, name="allreduce_", blocks=False):
    return operator(
        f"c10d::{name}",
        start,
        5,
        Input_Dims=[[[elements]], [], []],
        Input_type=["TensorList", "", "Scalar"],
        Concrete_Inputs=["", "", str(not blocks)],
    )


def work(start, elements, thread=201, length=20, **arguments):
    return annotation("gloo:all_reduce", start, length, thread, **tensor(elements), **arguments)


def collectives(events, groups=WORLD, recorded=()):
    entries = [dict(zip(("id", "group", "seq"), each, strict=True)) for each in recorded]
    keys = {**job(groups=groups, backend="gloo"), "stepwatch": {"collectives": entries}}
    return read([annotation("ProfilerStep#1", 0, 10**6), *events], keys).collectives


def pairs(events, **options):
    return [(each.issued, each.start) for each in collectives(events, **options)]


@pytest.mark.parametrize("apart", [1000, 6])
def test_a_reduce_scatter_of_a_list_keeps_its_own_parts(apart):
    """Blocking calls, and calls that are all queued before the first part starts."""
    events = [call(10 + apart * index, 8, "reduce_scatter_") for index in range(3)]
    events += [work(50 + 1000 * index + 100 * part, 8) for index in range(3) for part in range(4)]
    found = [(each.issued, each.start, each.end) for each in collectives(events)]
    assert found == [(10 + apart * i, 50 + 1000 * i, 370 + 1000 * i) for i in range(3)]


def test_sizes_restore_the_order_of_issue():
    events = [call(10, 8), call(20, 9), work(30, 9), work(40, 8, thread=202)]
    assert pairs(events) == [(10, 40), (20, 30)]


def test_recorded_numbers_restore_the_order_of_equal_collectives():
    events = [call(10, 8), call(20, 8), work(30, 8, External_id=1), work(40, 8, 202, External_id=2)]
    found = collectives(events, TWO_GROUPS, [(1, "1", 71), (2, "1", 70)])
    assert [(each.issued, each.start, each.sequence) for each in found] == [
        (10, 40, 70),
        (20, 30, 71),
    ]
    assert {(each.group, each.group_size, each.bytes) for each in found} == {("1", 2, 32)}


def test_a_missing_last_annotation_does_not_shift_a_queue():
    events = [call(10, 8), call(20, 8), call(30, 8), work(40, 8), work(45, 8, thread=202)]
    assert pairs(events) == [(10, 40), (20, 45)]


@pytest.mark.parametrize(("blocks", "gap"), [(True, 100), (False, 50_000)])
def test_a_missing_annotation_in_the_middle_does_not_shift_the_later_ones(blocks, gap):
    events = [call(n * gap, 8, blocks=blocks) for n in range(4)]
    events += [work(n * gap + 10, 8) for n in (0, 2, 3)]
    assert pairs(events) == [(n * gap, n * gap + 10) for n in (0, 2, 3)]


def test_an_annotation_from_before_the_trace_takes_no_call():
    assert pairs([work(5, 8), call(50, 8), work(60, 8)]) == [(None, 5), (50, 60)]


@pytest.mark.parametrize("last", [work(70, 8, finished=False), work(70, 8, length=-5e12)])
def test_an_unfinished_annotation_is_marked(last):
    found = collectives([call(10, 8), work(20, 8), call(60, 8), last])
    assert [(each.issued, each.finished) for each in found] == [(10, True), (60, False)]


@pytest.mark.parametrize("seed", range(20))
def test_two_workers_on_a_queue_pair_rightly_whichever_last_annotation_is_lost(seed):
    rng = random.Random(seed)
    now, free, truth = 0, {201: 0, 202: 0}, []
    for number in range(30):
        now += rng.choice([10, 10, 400])
        thread = min(free, key=free.get)
        start = max(now, free[thread]) + rng.randrange(1, 60)
        free[thread] = start + 50
        truth.append((now, start, thread, rng.choice([8, 8, 9]), number))
    seen = truth[: -1 if seed % 2 else None]
    events = [call(issued, size) for issued, _, _, size, _ in truth]
    events += [work(start, size, thread, 50, External_id=n) for _, start, thread, size, n in seen]
    recorded = [(n, "0", 100 + n) for *_, n in seen]
    assert pairs(events, recorded=recorded) == [each[:2] for each in seen]


@pytest.mark.parametrize(
    ("threads", "groups"),
    [
        ([201, 202, 205, 206], ["0", "0", "1", "1"]),
        ([201, 202, 205], ["0", None, "1"]),
        ([201, 205], [None, None]),
    ],
)
def test_a_workers_group_is_named_only_where_thread_order_settles_it(threads, groups):
    events = [work(100 * n, 8, thread) for n, thread in enumerate(threads)]
    assert [each.group for each in collectives(events, TWO_GROUPS)] == groups


def test_compute_is_the_callers_operators_without_their_waiting():
    events = [
        operator("aten::linear", 0, 100),
        operator("aten::addmm", 10, 80),
        operator("Torch-Compiled Region: 0/0", 200, 100),
        operator("_c10d_functional::wait_tensor", 220, 50),
        operator("autograd::engine::evaluate_function: SleepBackward", 400, 100),
        call(500, 8),
        work(510, 8),
        operator("aten::copy_", 515, 10, thread=201),
    ]
    summary = read(events, job(backend="gloo"))
    assert summary.compute_source == "operators"
    assert summary.compute.tolist() == [[0, 100], [200, 220], [270, 300]]


JOB = """
import torch, torch.distributed as dist
import torch._inductor.config  # The profiler would, in each process.

def run(rank):
    dist.init_process_group("gloo", rank=rank, world_size=3)
    pair = dist.new_group([1, 2])
    ones = torch.ones
    with torch.profiler.profile(record_shapes=True) as profile:
        with torch.profiler.record_function('a"b'):
            dist.all_reduce(ones(12))
        dist.broadcast(ones(3, dtype=torch.int64), 2)
        dist.barrier()
        dist.all_gather([ones(5) for _ in range(3)], ones(5))
        dist.all_gather_into_tensor(ones(18), ones(6))
        dist.reduce_scatter_tensor(ones(4), ones(12))
        dist.reduce_scatter(ones(5), [ones(5) for _ in range(3)])
        dist.all_to_all_single(ones(3 * (rank + 1), 2), ones(6, 2), [rank + 1] * 3, [1, 2, 3])
        for each in [dist.all_reduce(ones(size), async_op=True) for size in range(100, 120)]:
            each.wait()
        if rank == 0:
            dist.send(ones(7), 2)
        if rank == 2:
            dist.recv(ones(7), 0)
        if rank:
            dist.all_reduce(ones(9), group=pair)
            dist.barrier(pair), dist.barrier(pair)
        dist.barrier(), dist.barrier()
    profile.export_chrome_trace(f"{rank}.json")
    dist.destroy_process_group()

torch.multiprocessing.start_processes(run, nprocs=3, start_method="fork")
"""


def test_a_real_job_with_every_kind_of_collective(tmp_path):
    need_pinned_torch("has no reduce_scatter on gloo")
    run_python(["-c", JOB], cwd=tmp_path, with_store=True)
    common = [
        ("all_reduce", 48), ("broadcast", 24), ("all_gather", 20), ("all_gather", 24),
        ("reduce_scatter", 48), ("reduce_scatter", 20), ("all_to_all", 48),
        *(("all_reduce", 4 * size) for size in range(100, 120)),
    ]  # fmt: skip
    own = [[("send", 28)], [("all_reduce", 36)], [("recv", 28), ("all_reduce", 36)]]
    for rank in range(3):
        summary = summarize(f"{rank}.json")
        found = [each for each in summary.collectives if each.operation != "barrier"]
        assert (summary.rank, summary.world_size, summary.unrecognised) == (rank, 3, None)
        assert summary.groups == {"0": (0, 1, 2), **({"1": (1, 2)} if rank else {})}
        assert [(each.operation, each.input_bytes) for each in found] == common + own[rank]
        assert all(each.issued <= each.start for each in found)
        assert (found[1].peer, found[3].bytes, found[6].split_bytes) == (2, 72, (8, 16, 24))
        assert any(span.name.startswith('a"b') for span in summary.spans)
        if rank != 1:
            assert found[len(common)].peer == 2 - rank
