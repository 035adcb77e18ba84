"""Real ranks that die."""

import json
import platform
import re
import signal
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from stepwatch._cli import main
from stepwatch.formats.run_folder import RunFolder
from stepwatch.integrations.loop import TimeMonitor, track
from stepwatch.reports.load.run_record import main_run, read_run
from tests.support.helpers import helpers_of
from tests.support.ranks import Process, Ranks, run_python
from tests.support.waiting import wait_until

JOB = Path(__file__).with_name("job.py")


@contextmanager
def job(how, *victims, size=3, **env):
    with Ranks([JOB, how, *victims], size, env=env, hosted=False) as ranks:
        yield ranks
        assert "training goes on" not in ranks.output


def crash_line(ranks):
    (line,) = wait_until(lambda: re.findall(r"^stepwatch: (CRASH.*)", ranks.output, re.M))
    return line


def line_of(text):
    return next(n for n, line in enumerate(JOB.read_text().splitlines(), 1) if text in line)


def stored(folder="run"):
    return read_run(RunFolder(folder), main_run(RunFolder(folder)))


@pytest.mark.parametrize(
    ("how", "victim", "cause"),
    [
        ("raise", 1, r"ValueError: bad sample in https://data/shard-0042.tar \(job.py:\d+\)"),
        ("worker", 0, rf"KeyError: 'label' \(job.py:{line_of('label')}\)"),
        ("segv", 0, rf"killed by SIGSEGV \(job.py:{line_of('string_at')}\)"),
        ("kill", 1, r"killed by SIGKILL, at [\d.]+ .B of its [\d.]+ .B limit"),
    ],
)
def test_one_line_names_the_first_to_die_and_reaches_sinks_and_files(how, victim, cause, capsys):
    with job(how, victim, size=2) as ranks:
        outcomes = ranks.wait()
        line, own_log = crash_line(ranks), ranks.processes[victim].output
    follower = 1 - victim
    expected = rf"CRASH: rank {victim}, on \S+ at step 21: {cause}; the errors of rank {follower} f"
    assert re.match(expected, line), line
    assert [each.status for each in outcomes][follower] == 1
    assert f"SINK failed {line}" in outcomes[0].output + outcomes[1].output
    assert ("Stack of rank 0, training thread" in own_log) == (how == "segv")
    record = wait_until(lambda: stored().crash and stored())
    assert (record.condition, record.crash.message) == ("failed", line)
    assert main(["watch", "run", "--once"]) in (0, 1)
    assert f"CRASH: rank {victim}" in capsys.readouterr().out


def test_ranks_without_a_common_disk_that_fail_together_get_one_line():
    with job("raise", 1, 2, OWN_DISKS="1") as ranks:
        first = ranks.wait()[0]
        line = crash_line(ranks)
    assert re.search(r"; rank [12] also failed, independently of it; the errors of rank 0 f", line)
    assert f"SINK failed {line}" in first.output
    assert stored("host0/run").crash.message == line


def test_it_holds_when_the_launcher_ends_the_others_at_once():
    with job("exit", 1, AS_NCCL="1") as ranks:
        wait_until(lambda: ranks.output.count("waiting") == 2, seconds=200)
        ranks.processes[1].wait()
        line = crash_line(ranks)
        for process in ranks.processes:
            process.signal(signal.SIGTERM)
        first, _, last = ranks.wait()
        assert crash_line(ranks) == line
    assert "rank 1, on " in line and "exited with status 3" in line
    assert (first.status, last.status) == (-signal.SIGTERM, -signal.SIGTERM)
    assert f"SINK failed {line}" in first.output
    assert json.loads(Path("run/progress.json").read_text())["state"] == "failed"


def test_a_host_that_vanishes_is_named_by_rank_0():
    with job("vanish", 1, size=2) as ranks:
        ranks.wait()
        assert re.match(
            r"CRASH: rank 1, on \S+ near step \d+: stopped answering", crash_line(ranks)
        )


ALONE = """
import ctypes, faulthandler, glob, os, sys, time
from stepwatch.integrations.loop import TimeMonitor, track
from stepwatch.integrations.sinks import WebhookSink
sinks = [WebhookSink(), print] if "STEPWATCH_WEBHOOK_URL" in os.environ else []
with track(TimeMonitor(output_dir="run", sinks=sinks), steps=10) as run:
    for step in run.train(range(10)):
        time.sleep(0.2 * (step == 2))
        while step == 3 and not any(map(os.path.getsize, glob.glob("run/events/*/*.jsonl"))):
            time.sleep(0.001)
        if step == 4:
            {}
"""


def run_alone(statement, **env):
    with Process([sys.executable, "-c", ALONE.format(statement)], env) as process:
        process.wait()
        wait_until(lambda: not helpers_of(process.pid))
        return process.output


LATER_SINK = """\
sinks = [WebhookSink(os.environ["URL"])]
            with track(TimeMonitor(output_dir="run", sinks=sinks), steps=5, start_step=3) as inner:
                [n and ctypes.string_at(0) for n in inner.train(range(2))]"""


@pytest.mark.parametrize(
    ("statement", "variable"),
    [("ctypes.string_at(0)", "STEPWATCH_WEBHOOK_URL"), (LATER_SINK, "URL")],
    ids=["from the start", "made after the helper"],
)
def test_the_helper_of_a_lone_process_tells_our_own_sinks(statement, variable):
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        output = run_alone(statement, **{variable: url})
        server.shutdown()
    assert re.search(
        r"CRASH: rank 0, on \S+ at step 5: killed by SIGSEGV \(<string>:1[24]\)\n", output
    )
    assert "killed by SIGSEGV" in bodies[0] and "state='failed'" not in output
    assert stored().condition == "failed"


@pytest.mark.parametrize(
    "statement",
    ["os.kill(os.getpid(), 15)", "raise KeyboardInterrupt", "sys.exit()", "os._exit(0)"],
)
def test_an_end_that_was_meant_is_no_crash(statement):
    assert "CRASH" not in run_alone(statement)


@pytest.mark.skipif(
    tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (6, 15),
    reason="this kernel forgets an exit status once the parent has it",
)
def test_the_exit_status_of_a_rank_that_is_gone_before_its_helper_is_up():
    script = ALONE.format("os._exit(3)").replace("0.2", "0")
    # A shell collects the status at once.
    with Process(["sh", "-c", '"$0" -c "$1"; true', sys.executable, script]) as shell:
        wait_until(lambda: "CRASH" in shell.output)
        wait_until(lambda: stored().condition == "failed")
        assert "at step 5: exited with status 3" in shell.output


def test_the_jobs_own_faulthandler_outlives_the_run():
    script = ALONE.format("faulthandler.enable()") + "ctypes.string_at(0)"
    with Process([sys.executable, "-c", script]) as process:
        assert "Fatal Python error: Segmentation fault" in process.wait().output


def test_a_rank_with_over_a_thousand_open_files_keeps_its_helper():
    files = """import os, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
files = [os.dup(2) for _ in range(1100)]"""
    with Process([sys.executable, "-c", files + ALONE.format("ctypes.string_at(0)")]) as process:
        wait_until(lambda: "killed by SIGSEGV" in process.output or "Traceback" in process.output)
        assert "Traceback" not in process.output


def test_a_forked_process_that_leaves_its_run_open_is_not_taken_for_killed():
    script = """
import multiprocessing
from stepwatch.integrations.loop import TimeMonitor, track
def train():  # Keras and the Hugging Face Trainer have no hook for an exception either.
    track(TimeMonitor(output_dir="run")).__enter__()
    raise KeyError("label")
child = multiprocessing.get_context("fork").Process(target=train)
child.start()
child.join()
"""
    with Process([sys.executable, "-c", script]) as process:
        output = process.wait().output
    assert "fit failed" in output and "killed" not in output


def test_the_fault_handler_serves_overlapping_runs_and_spares_a_later_one():
    script = """
import ctypes, faulthandler, signal
from stepwatch.common.processes import handler_in_c
from stepwatch.runtime.crashes.black_box import BlackBox
start_up, fit = BlackBox(), BlackBox()
start_up.close()
assert faulthandler.is_enabled() and start_up.last_stacks == fit.last_stacks
signal.signal(signal.SIGBUS, signal.SIG_DFL)  # As Lightning does at the end of a fit.
fit.close()
assert not faulthandler.is_enabled()
fit, libc = BlackBox(), ctypes.CDLL(None)
libc.signal(signal.SIGSEGV, libc.getpid)  # As a JVM does, when the job first reads from HDFS.
fit.close()
assert handler_in_c(signal.SIGSEGV) == ctypes.cast(libc.getpid, ctypes.c_void_p).value
"""
    run_python(["-c", script])


@pytest.mark.parametrize(
    ("error", "state"),
    [(type("TrialPruned", (Exception,), {}), "interrupted"), (OSError, "failed")],
)
def test_a_pruned_trial_has_not_failed(error, state, without_reports):
    monitor = TimeMonitor()
    with pytest.raises(error), track(monitor):
        raise error
    assert monitor.progress.state == state
