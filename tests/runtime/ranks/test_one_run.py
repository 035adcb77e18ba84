"""A run's identity, footprint and end, in real jobs."""

import json
import re
from pathlib import Path

import pytest

from tests.support.needs import need_module
from tests.support.ranks import Ranks, free_port, run_python, run_ranks, store_environment


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    arguments, folder = ["-m", "tests.runtime.ranks.one_run_job"], tmp_path_factory.mktemp("run")
    with Ranks(arguments, hosted=False, cwd=folder) as ranks:
        outcomes = ranks.wait()
    everything = "\n".join(each.output for each in outcomes)
    assert [each.status for each in outcomes] == [0, 0] and "goes on" not in everything, everything
    return lambda name: [
        each.output.split(f"=== {name}\n")[1].split("=== ")[0] for each in outcomes
    ]


def run_ids(logs):
    return {re.search(r"^run (.*)", log, re.M)[1] for log in logs}


def test_a_run_on_one_rank_is_watched_alone_and_waits_for_no_other(job):
    first, _ = job("on_rank_0_alone")
    assert "VERDICT for steps 7-9" in first and "delivered no summary" not in first
    assert int(re.search(r"seconds (\d+)", first)[1]) < 100  # Its wait for summaries is 120 s.


def test_the_next_run_is_one_again_and_only_the_chosen_ranks_record(job):
    logs = job("after_a_test_on_rank_0_alone")
    assert len(run_ids(logs)) == 1
    folder = re.findall(r"results in (\S+)", logs[0])[-1]
    assert [path.name.split(".")[1] for path in Path(folder).glob("traces/*/*")] == ["rank1"]
    (window,) = json.loads(Path(folder, "analysis.json").read_text())["windows"]
    assert [rank["rank"] for rank in window["ranks"]] == [1]


def test_a_rank_has_four_threads_one_connection_and_one_helper(job):
    for log in job("footprint"):
        threads, connections, processes = map(int, re.search(r"processes: (.*)", log)[1].split())
        assert (2 <= threads <= 4, connections, processes) == (True, 1, 1)


def test_watching_goes_on_in_a_new_process_group(job):
    assert "STALL culprit: rank 1, in other at step 11" in job("new_process_group")[0]


def test_with_too_few_files_on_the_stores_host_it_says_so(job):
    assert "`ulimit -n`); each rank is watched alone" in job("too_few_files")[0]


@pytest.mark.parametrize("name", ["on_rank_0_alone", "footprint", "new_process_group"])
def test_our_keys_leave_the_store(job, name):
    if "our keys" not in job(name)[0]:
        pytest.skip("this torch does not list a store's keys")
    assert "our keys: []" in job(name)[0]


ATTEMPT = """
import os, sys, time, torch, torch.distributed as dist
from stepwatch.integrations.loop import TimeMonitor, track

rank, hangs = int(os.environ["RANK"]), sys.argv[1] == "1"
agent = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
dist.init_process_group("gloo", store=agent, rank=rank, world_size=2)
dist.barrier()
for key in agent.list_keys() if rank == 0 else ():  # torch trips over its own stale addresses.
    "stepwatch" in key or agent.delete_key(key)
monitor = TimeMonitor(on_stall="abort", stall_seconds=2, stall_factor=0, abort_seconds=0)
with track(monitor) as run:
    for step in run.train(range(30)):
        dist.all_reduce(torch.ones(1))
        time.sleep(600 if hangs and (rank, step) == (1, 10) else 0.03)
print("run", monitor.progress.run_id)
"""


def test_after_a_restart_no_rank_obeys_the_last_attempts_abort():
    with Ranks(["-c", ATTEMPT, 1]) as first:
        if not hasattr(first.store, "list_keys"):
            pytest.skip("this torch does not list a store's keys")
        assert [each.status for each in first.wait()] == [86, 86], first.output
        assert any("stepwatch" in key for key in first.store.list_keys())
        second = run_ranks(["-c", ATTEMPT, 2], env=store_environment(first.store))
        assert [key for key in first.store.list_keys() if "stepwatch" in key] == []
    assert len(run_ids(each.output for each in second)) == 1
    assert len(list(Path("stepwatch").iterdir())) == 2


ELSEWHERE = """
import sys
{setup}
from stepwatch.callbacks import TimeMonitor

monitor = TimeMonitor(1, 6, sinks=[lambda progress: print("sent", progress.state)])
monitor.on_train_begin()
for batch in range(6):
    monitor.on_train_batch_begin(batch)
    monitor.on_train_batch_end(batch)
monitor.on_train_end()
assert "torch" not in sys.modules
"""


def spoke(outcomes):
    logs = sorted(path.name for path in Path().glob("stepwatch/*/events/*/*"))
    assert logs == ["rank-0.jsonl", "rank-1.jsonl"]
    return [(bool(each.having("stepwatch:")), bool(each.having("sent"))) for each in outcomes]


def test_under_jax_on_several_hosts_only_rank_0_logs_and_calls_sinks():
    need_module("jax")
    address = f"127.0.0.1:{free_port()}"
    setup = (
        "import jax, os; jax.distributed.initialize("
        f"{address!r}, 2, int(os.environ['RANK']), coordinator_bind_address={address!r})"
    )
    assert spoke(run_ranks(["-c", ELSEWHERE.format(setup=setup)], forked=False)) == [
        (True, True),
        (False, False),
    ]


def test_under_tensorflow_the_chief_is_rank_0():
    # TF_CONFIG is all that is read, so TensorFlow only has to look imported.
    script = ELSEWHERE.format(setup="sys.modules['tensorflow'] = type(sys)('tensorflow')")
    cluster = {"worker": ["127.0.0.1:1"], "chief": ["127.0.0.1:2"]}
    configs = [
        {"cluster": cluster, "task": {"type": kind, "index": 0}} for kind in ("chief", "worker")
    ]
    outcomes = [run_python(["-c", script], env={"TF_CONFIG": json.dumps(each)}) for each in configs]
    assert spoke(outcomes) == [(True, True), (False, False)]


def test_rank_0_writes_each_ranks_pace(job):
    folder = re.findall(r"results in (\S+)", job("new_process_group")[0])[-1]
    overview = json.loads(Path(folder, "ranks.json").read_text())
    assert (overview["format"], [row["rank"] for row in overview["ranks"]]) == (1, [0, 1])


DESTROYS_EARLY = """
import os, sys, time, torch, torch.distributed as dist
from stepwatch.integrations.loop import DistProfiler, TimeMonitor, track
from stepwatch.runtime.stalls import desertion
from tests.runtime.ranks.one_run_job import RANK, join_group

desertion._PATIENCE_SECONDS = 600  # Any wait for what cannot come outlasts the test.
if sys.argv[1] == "launcher":
    dist.init_process_group("gloo")
else:
    del os.environ["TORCHELASTIC_USE_AGENT_STORE"]
    join_group()
with track(TimeMonitor(), DistProfiler(gather_seconds=600, finish_seconds=1200)) as run:
    for step in run.train(range(10)):
        dist.all_reduce(torch.ones(1))
    if str(RANK) in sys.argv[2]:
        dist.destroy_process_group()
if dist.is_initialized():
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("host", "destroyers", "said"),
    [
        ("launcher", "01", "VERDICT for steps 7-9 on 2 ranks"),
        ("rank 0", "01", "destroyed before rank 1 could deliver a summary of steps 7-9"),
        ("rank 0", "1", "VERDICT for steps 7-9 on 2 ranks"),
    ],
)
def test_a_job_that_destroys_its_group_inside_the_run_ends_at_once(host, destroyers, said):
    with Ranks(["-c", DESTROYS_EARLY, host, destroyers], hosted=host == "launcher") as ranks:
        first, second = ranks.wait()
    output = first.output + second.output
    assert (first.status, second.status) == (0, 0), output
    assert first.having(said) and first.having("fit finished"), output
    assert "goes on" not in output
    # torch warns of a call that is under way as the store closes.
    assert "c10d" not in output or (host, destroyers) == ("rank 0", "01")
