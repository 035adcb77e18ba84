"""Faults on simulated GPUs, through the real watchdog and through `diagnose`."""

import pickle
from collections import Counter
from dataclasses import replace

import pytest

from tests.nccl.cluster import Settings
from tests.nccl.jobs import FAULTY_STEP, Job, Layout, random_job
from tests.nccl.monitored import diagnosed, watch
from tests.support.needs import need_public_data

pytestmark = pytest.mark.usefixtures("no_faults")
MEGATRON = Layout(data=2, tensor=2, stages=2, shards=True, experts=True, syncs_every=1000)
RECORDERS = {
    "plain": Settings(),
    "timing": Settings(times_calls=True),
    "blocking wait": Settings(blocks=True),
    "off": Settings(records=False),
}
# Each of these seeds once gave a wrong verdict.
SEEDS = (*range(35), 66, 128, 134, 227, 239, 247, 598, 675, 1074, 1081, 10_352)


def test_no_verdict_on_random_jobs_is_wrong():
    grades = Counter()
    for job in map(random_job, SEEDS):
        for report in (watch(job)[0], diagnosed(job), diagnosed(job, only_active=True)):
            assert job.grade(report) != "wrong", (job, report.message)
            grades[job.grade(report)] += 1
    assert grades["right"] > grades["undecided"]


@pytest.mark.parametrize("recorder", RECORDERS)
def test_a_hang_on_the_host_is_named_with_its_line(recorder):
    layout = replace(MEGATRON, batches_messages=True)
    report, _ = watch(Job(layout, "host", (5,), RECORDERS[recorder]))
    assert (report.cause, report.culprits) == ("hang", (5,))
    assert f"at step {FAULTY_STEP}: train.py:99 in train (host node5)" in report.message


@pytest.mark.parametrize("recorder", RECORDERS)
@pytest.mark.parametrize("layout", [MEGATRON, Layout(stages=4, batches_messages=True)])
def test_a_healthy_job_stays_quiet(recorder, layout):
    assert watch(Job(layout, None, (), RECORDERS[recorder]), seconds=6) == (None, [])


def test_a_gpu_that_stopped_is_named_though_its_host_is_steps_ahead():
    job = Job(Layout(4, shards=True, syncs_every=1000), "dying GPU", (2,))
    report, _ = watch(job)
    assert (report.cause, report.culprits) == ("device", (2,))
    assert report.ranks[2].train_step > FAULTY_STEP + 1
    assert "its GPU has stopped while its host ran on: ranks 0-1, 3 completed" in report.message


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ("extra", f"added broadcast in step {FAULTY_STEP} at train.py:99"),
        ("size", "has BFloat16 [4097] where others have BFloat16 [4096]"),
        ("skip", f"skipped all_reduce in step {FAULTY_STEP} at train.py:70"),
    ],
)
def test_of_two_ranks_the_one_that_diverged_is_named_and_where(fault, says):
    report, _ = watch(Job(Layout(2, syncs_every=1000), fault, (0,)))
    assert (report.cause, report.culprits) == ("mismatch", (0,))
    assert says in report.message


@pytest.mark.parametrize("buffers_sends", [False, True])
def test_a_dead_link_names_the_pair_and_blames_neither(buffers_sends):
    job = Job(Layout(1, stages=4), "link", (1, 2), Settings(buffers_sends=buffers_sends))
    report, _ = watch(job)
    assert (report.cause, report.culprits) == ("link", ())
    assert "ranks 1 and 2 are" in report.message or "ranks 1-2 wait for messages" in report.message


def test_behind_a_cuda_graph_a_gpu_that_only_waits_is_not_named():
    layout = Layout(3, tensor=2, replays_graphs=True)
    assert watch(Job(layout, "host", (3,)))[0].culprits == (3,)
    assert watch(Job(layout, "kernel", (3,), seed=239))[0].culprits == ()


def test_the_simulated_dumps_look_like_the_real_ones():
    def shape(dumps):
        entries = [entry for dump in dumps for entry in dump["entries"]]
        fields = {(name, type(value)) for entry in entries for name, value in entry.items()}
        states = {(entry["state"], entry["retired"]) for entry in entries}
        names = {
            entry["profiling_name"].translate(dict.fromkeys(b"0123456789")) for entry in entries
        }
        statuses = {name for dump in dumps for own in dump["pg_status"].values() for name in own}
        return fields, states, names, statuses

    def counts_as_torch_does(dump):
        """A message repeats the last collective's number, and `op_id` counts both."""
        single = [each for each in dump["entries"] if "coalesced" not in each["profiling_name"]]
        return all(e["op_id"] == e["collective_seq_id"] + e["p2p_seq_id"] for e in single)

    files = (need_public_data("hangs") / "gpu-error").iterdir()
    real = [pickle.loads(file.read_bytes()) for file in files]
    cluster = Job(MEGATRON, "dying GPU", (6,), Settings(keeps_stacks=False)).hung()
    simulated = [host.dump(onlyActive=True) for host in cluster.hosts]
    for ours, theirs in zip(shape(simulated), shape(real), strict=True):
        assert ours and ours <= theirs
    assert all(map(counts_as_torch_does, real + simulated))
