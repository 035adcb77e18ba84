"""`stepwatch analyze`, as a user runs it."""

import gzip
import json
import os
import pty
import socket
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec
import pytest

from stepwatch._cli import main
from stepwatch._commands import analyze
from stepwatch.formats.probe import CollectivePoint
from stepwatch.formats.run_folder import RunFolder
from tests.analysis.synthetic import data_parallel
from tests.probe.made_up import probe_result
from tests.support.needs import need_module
from tests.support.ranks import Process, run_python
from tests.support.waiting import wait_until

COMMAND = [sys.executable, "-m", "stepwatch", "analyze"]


@pytest.fixture
def traces():
    """Rank 2 is late, and the clocks of ranks 1 and 3 are minutes off."""
    job = data_parallel(world_size=4, delays={2: 5000})
    return job.write("traces", skew={1: 3e8, 3: -7e7}, host=lambda rank: f"node{rank}")


@pytest.fixture
def as_json(capfd):
    def run(*words):
        assert main(["analyze", "--json", *words]) == 0
        return json.loads(capfd.readouterr().out)

    return run


def test_an_ascii_terminal_gets_stand_ins(traces):
    output = run_python([*COMMAND[1:], "traces"], env={"PYTHONIOENCODING": "ascii"}).output
    assert " us " in output
    assert output.isascii()


@pytest.mark.parametrize("out", ["out", "memory://rerun"])
def test_a_rerun_leaves_no_export_of_an_earlier_analysis(traces, out):
    folder = RunFolder(out)
    folder.write_bytes("analysis-notes.csv", b"the user's own")
    assert main(["analyze", "traces", "-o", out, "--export", "db"]) == 0
    assert main(["analyze", "traces", "-o", out]) == 0
    assert "analysis.db" not in folder.names() and "analysis-ranks.csv" in folder.names()
    assert main(["analyze", "traces", "-o", out, "--export", "db"]) == 0
    assert folder.names() == ["analysis-notes.csv", "analysis.db", "analysis.json"]


def test_it_prints_the_verdict_and_tables_and_writes_nothing(traces, capfd):
    assert main(["analyze", "traces"]) == 0
    out, err = capfd.readouterr()
    assert "rank 2 on node2" in out.splitlines()[0]
    assert "Who made whom wait" in out
    assert (err, os.listdir()) == ("", ["traces"])


def test_json_on_stdout_is_the_file_byte_for_byte(traces, capfdbinary):
    assert main(["analyze", "traces", "--json", "-o", "out"]) == 0
    assert capfdbinary.readouterr().out == Path("out/analysis.json").read_bytes()
    assert Path("out/analysis-ranks.csv").exists()
    assert not Path("out/analysis.db").exists()


def test_exports_beside_the_traces_do_not_change_the_next_analysis(traces, as_json):
    outputs = ["-o", "traces", "--export=text", "--export=db", "--perfetto=traces/all.json"]
    assert as_json("traces", *outputs) == as_json("traces")
    with closing(sqlite3.connect("traces/analysis.db")) as database:
        assert database.execute("SELECT straggler FROM windows").fetchall() == [(2,)]


def test_the_timeline_puts_the_ends_of_a_collective_together(traces, as_json):
    as_json("traces", "--perfetto", "all.json.gz")
    events = json.loads(gzip.decompress(Path("all.json.gz").read_bytes()))["traceEvents"]
    ends = {}
    for event in events:
        if event.get("cat") == "kernel" and "nccl" in event["name"]:
            ends.setdefault(event["pid"], []).append(event["ts"] + event["dur"])
    ours = [each["ts"] for each in events if each["ph"] == "e" and "transfer" in each["name"]]
    assert len(ends) == 4
    assert all(sorted(each) == pytest.approx(sorted(ours), abs=1) for each in ends.values())


def test_a_real_job_s_timeline_keeps_every_slice(real_traces, as_json):
    folder = real_traces / "dlrm-8-ranks"
    as_json(str(folder), "--perfetto", "all.json")

    def slices(path):
        return sum(each["ph"] == "X" for each in json.loads(path.read_text())["traceEvents"])

    assert slices(Path("all.json")) == sum(map(slices, folder.glob("*.json")))


def test_input_and_output_may_be_urls(traces, as_json, tmp_path):
    with zipfile.ZipFile("run.zip", "w") as archive:
        for path in traces:
            archive.write(path)
    url = f"zip://traces::{tmp_path}/run.zip"
    out = f"file://{tmp_path}/out"
    (window,) = as_json(url, "-o", out, "--perfetto", f"{out}/all.json")["windows"]
    assert window["straggler"] == as_json("traces")["windows"][0]["straggler"]
    assert {"analysis.json", "all.json"} <= set(os.listdir("out"))


def test_a_saved_probe_gives_the_share_of_the_machine(traces, as_json):
    probe = probe_result(["node0", "node1", "node2", "node3"])
    probe.device, probe.backend = "cuda", "nccl"
    probe.collectives = [CollectivePoint("all_reduce", 1 << 20, 5, 1.0, 0.0, 10.0, 15.0)]
    Path("probe.json").write_bytes(msgspec.json.encode(probe))
    (operation,) = as_json("traces", "--probe", "probe.json")["windows"][0]["operations"]
    assert operation["machine_pct"] == pytest.approx(100 * operation["bus_gbps"] / 15, rel=1e-3)


def test_an_unreadable_file_is_named_and_the_rest_are_analysed(traces, capfd):
    traces[0].write_bytes(b"")
    assert main(["analyze", "traces", "--json"]) == 0
    out, err = capfd.readouterr()
    assert json.loads(out)["windows"][0]["missing_ranks"] == [0]
    assert err.count("\n") == 1
    assert traces[0].name in err


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["absent"], "absent"),
        (["notes.txt"], "notes.txt: not a profiler trace"),
        (["nosuchscheme://traces"], "nosuchscheme"),
        (["traces", "--probe", "notes.txt"], "notes.txt"),
        (["traces", "--export", "db"], "--export needs --output"),
        (["traces", "-o", "notes.txt/out"], "notes.txt: is a file"),
        (["traces", "-o", "nosuchscheme://out"], "nosuchscheme"),
        (["traces", "-o", ""], "not ''"),
        (["traces", "--perfetto", "traces"], "traces: is a folder"),
        (["traces", "--perfetto", "pipe"], "pipe: is not a regular file"),
        (["traces", "--perfetto", "traces/rank0.pt.trace.json"], "is a trace"),
        (["notes.txt", "--perfetto", "traces/rank0.pt.trace.json"], "is a trace"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(words, complaint, traces, capfd):
    Path("notes.txt").write_text("no trace")
    os.mkfifo("pipe")
    before = traces[0].read_bytes()
    assert main(["analyze", *words]) == 2
    out, err = capfd.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert complaint in err
    assert traces[0].read_bytes() == before


def test_json_loads_nothing_heavy_and_tables_load_no_framework(traces):
    script = """
import sys
from stepwatch._cli import main
assert main(["analyze", "traces", "--json"]) == 0
assert not {"rich", "fsspec", "sqlite3", "distributed", "jinja2"} & set(sys.modules)
assert main(["analyze", "traces", "-o", "out", "--export=db", "--perfetto=all.json"]) == 0
assert not {"torch", "lightning"} & set(sys.modules)
"""
    assert run_python(["-c", script]).having("VERDICT")


def test_a_terminal_gets_a_progress_bar_and_stdout_stays_clean(traces):
    ours, theirs = pty.openpty()
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm", "PYTHONUTF8": "1"}
    with (
        open("out.json", "wb") as out,
        open(ours, "rb", buffering=0) as terminal,
        subprocess.Popen(
            [*COMMAND, "traces", "--json"], stdout=out, stderr=theirs, env=environment
        ) as process,
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # Linux ends a terminal's output with an error.
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.returncode == 0, shown
    assert b"Reading traces" in shown
    assert b"4/4" in shown
    assert json.loads(Path("out.json").read_text())["format"] == 1


CLUSTER = """
import sys, time
from distributed import LocalCluster

sys.modules.update(dict.fromkeys(sys.argv[1:]))  # These are not installed.
with LocalCluster(
    n_workers=2, threads_per_worker=1, processes=False, protocol="tcp", host="127.0.0.1",
    dashboard_address="127.0.0.1:0", worker_dashboard_address="127.0.0.1:0",
    scheduler_kwargs={"dashboard": False},
) as cluster:
    print("ADDRESS", cluster.scheduler_address, flush=True)
    while sum(worker.state.executed_count for worker in cluster.workers.values()) == 0:
        time.sleep(0.05)
    print("WORKED", flush=True)
    time.sleep(400)
"""


@contextmanager
def dask_cluster(*missing_modules):
    need_module("distributed")
    Path("elsewhere").mkdir()
    with Process([sys.executable, "-c", CLUSTER, *missing_modules], cwd="elsewhere") as cluster:
        wait_until(lambda: "ADDRESS tcp" in cluster.output or not cluster.running)
        assert cluster.running, cluster.output
        yield cluster, cluster.output.partition("ADDRESS ")[2].split()[0]


def test_a_cluster_without_stepwatch_gets_one_line(traces, capfd):
    with dask_cluster("stepwatch") as (_, address):
        assert main(["analyze", "traces", "--dask", address]) == 2
    err = capfd.readouterr().err
    assert "need this version of stepwatch" in err
    assert err.count("\n") == 1


def test_a_dask_cluster_gives_the_same_result_and_sees_changed_files(traces, as_json):
    with dask_cluster() as (cluster, address):
        assert as_json("traces", "--dask", address) == as_json("traces")
        wait_until(lambda: "WORKED" in cluster.output, "a task to have run on the cluster")
        data_parallel(world_size=4, delays={1: 5000}).write("traces")
        traces[3].write_bytes(b"")
        again = as_json("traces", "--dask", address)
    assert again["windows"][0]["straggler"]["rank"] == 1
    assert len(again["unreadable"]) == 1


def test_a_scheduler_that_is_not_there_gets_one_line(traces, capfd, monkeypatch):
    need_module("distributed")
    monkeypatch.setattr(analyze, "DASK_CONNECT_SECONDS", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        assert main(["analyze", "traces", "--dask", address]) == 2
    err = capfd.readouterr().err
    assert err.startswith(f"stepwatch: --dask {address}: no Dask scheduler answers")
    assert err.count("\n") == 1


def test_without_dask_it_says_what_to_install(traces, capfd, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert main(["analyze", "traces", "--dask", "unused"]) == 2
    assert "stepwatch[dask]" in capfd.readouterr().err
