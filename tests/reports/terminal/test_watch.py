import io
import signal
import sys
import time

import pytest
from rich.console import Console

from stepwatch import Alert
from stepwatch._cli import main
from stepwatch.reports.terminal.follower import Follower
from stepwatch.reports.terminal.live import show_screen
from tests.reports.made_up import LATER_RUN, RUN, MadeUpRun
from tests.support.ranks import Process
from tests.support.waiting import wait_until

ODD_TEXT = "[bold]x[/] :smile: \x1b[2J"
ENDLESS_JOB = """
import time
from stepwatch.callbacks import TimeMonitor

monitor = TimeMonitor(num_epoch=1, num_train_steps=10**6, output_dir="run")
monitor.on_train_begin()
monitor.on_epoch_begin(0)
for batch in range(10**6):
    monitor.on_train_batch_begin(batch)
    time.sleep(0.05)
    monitor.on_train_batch_end(batch)
"""


@pytest.fixture
def stalled(tmp_path):
    run = MadeUpRun(tmp_path, ranks=1024)
    run.train(42)
    stuck = {rank: {"phase_seconds": 45} for rank in range(1024)}
    stuck[700] = {"phase": "data", "phase_seconds": 45, "host": ODD_TEXT}
    run.paces({**stuck, 900: {"heard_seconds": 50}})
    alert = Alert("culprit", f"STALL culprit: rank 700 {ODD_TEXT}", 42)
    run.beat("stalled", time=time.time() + 3600, alerts=(alert,))
    return run


def test_piped_it_prints_plain_lines_with_the_telling_ranks_first(stalled, capsys):
    assert main(["watch", str(stalled.folder), "--once"]) == 0
    lines = capsys.readouterr().out.splitlines()
    odd = ODD_TEXT.replace("\x1b", "\\x1b")
    assert lines[1].startswith("42.0% | ")
    assert "step 42/100 | 100 ms/step | ETA 5.8 s" in lines[1]
    assert lines[2] == f"STALL culprit: rank 700 {odd}"
    assert lines[3].startswith("  rank 900 on node-112: backward, not heard for 50 s")
    assert (
        lines[4] == f"  rank 700 on {odd}: data for 45 s | step 42 | 100 ms/step | own work 60 ms"
    )
    assert lines[-2] == "  and 1,016 more ranks"
    assert lines[-1] == "STALLED: the job is alive, and stuck; no step for 4.2 s, in backward"


def test_the_screen_fits_a_small_terminal_and_obeys_no_name(stalled):
    terminal = Console(file=io.StringIO(), force_terminal=True, width=80, height=24)
    show_screen(terminal, iter([Follower(str(stalled.folder)).look()]))
    shown = terminal.file.getvalue()
    for part in ("STALLED", "━" * 30, "42.0%", "ETA 5.8 s", "data for 45 s", "of 1,024"):
        assert part in shown
    assert "STALL culprit: rank 700 [bold]x[/] :smile: \\x1b[2J" in shown
    assert "\x1b[2J" not in shown


@pytest.mark.parametrize(("state", "status"), [("finished", 0), ("failed", 1)])
def test_it_ends_with_the_newest_run_and_passes_on_how(tmp_path, capsys, state, status):
    MadeUpRun(tmp_path / RUN).beat()
    MadeUpRun(tmp_path / LATER_RUN, LATER_RUN).end(state)
    assert main(["watch", str(tmp_path)]) == status
    assert capsys.readouterr().out.splitlines()[-1].startswith(state.upper())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing"], "missing: no such folder"),
        (["."], "has no progress.json"),
        (["damaged"], "progress.json: not a file that stepwatch wrote"),
        (["damaged/progress.json"], "has no progress.json"),
        (["nowhere://x"], "nowhere://x: "),
        ([".", "--interval", "0"], "above 0, not 0"),
    ],
)
def test_unusable_input_gets_one_line(tmp_path, capsys, arguments, cause):
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged/progress.json").write_text("{")
    assert main(["watch", *arguments]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_real_job_is_followed_until_it_is_killed_and_then_reported(tmp_path, capsys):
    watch = [sys.executable, "-m", "stepwatch", "watch", "run", "--interval", "0.2"]
    with Process([sys.executable, "-c", ENDLESS_JOB], cwd=tmp_path) as job:
        wait_until((tmp_path / "run/progress.json").exists, "the first heartbeat")
        with Process(watch, cwd=tmp_path) as watcher:
            wait_until(lambda: watcher.output.count("ms/step | ETA") >= 2, "progress")
            wait_until(lambda: b'"pace"' in next(tmp_path.glob("run/events/*/rank-*")).read_bytes())
            wait_until(lambda: "RUNNING" in watcher.output, "a sign of life")
            job.signal(signal.SIGKILL)
            job.wait()
            status, output = watcher.wait()
    assert status == 1
    assert output.splitlines()[-1].startswith("FAILED after ")
    assert "CRASH: rank 0, on " in output and "killed by SIGKILL" in output
    assert main(["report", "run"]) == 0
    assert capsys.readouterr().out.startswith("Rank 0 crashed at step")
    assert 'data-chart="steps"' in (tmp_path / "run/report.html").read_text(encoding="utf-8")
