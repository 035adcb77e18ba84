"""Jobs of several attempts, each a process that trains from the last checkpoint to its fate."""

import json
import os
import signal
import time
from pathlib import Path

from stepwatch import section
from stepwatch.callbacks import final_report
from stepwatch.integrations.loop import TimeMonitor, track
from stepwatch.runtime.run import signals
from stepwatch.runtime.run.output import Output
from tests.support.forked import fork_each
from tests.support.helpers import helpers_of
from tests.support.waiting import wait_until


def attempt(fate=None, at=None, **options):
    """It saves every 30 steps of 100."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    saved = Path("checkpoint")
    start = int(saved.read_text()) if saved.exists() else 0
    try:
        with track(TimeMonitor(**options), steps=100, start_step=start) as run:
            for step in run.train(range(start, 100)):
                if step == at:
                    fate()
                time.sleep(0.003)
                if (step + 1) % 30 == 0:
                    with run.checkpoint():
                        saved.write_text(str(step + 1))
    finally:
        os._exit(0)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def hang():
    with section("upload", seconds=1):
        time.sleep(100)


def kill_after(was_recorded):
    def is_due():
        files = list(Path().glob("run/job.json"))
        return files and was_recorded(json.loads(files[0].read_text())["attempts"][-1])

    wait_until(is_due)
    os.kill(os.getpid(), signal.SIGKILL)


def preempted():
    attempt(terminate, 55, output_dir="run")
    attempt(terminate, 85, output_dir="run")
    attempt(output_dir="run")


def lose_the_host():
    """A helper that outlived the rank would report a crash."""
    for helper in wait_until(lambda: helpers_of(os.getpid())):
        helper.kill()
    kill_after(lambda own: own["last_step"] == 40)


def killed_and_aborted():
    attempt(lose_the_host, 40, output_dir="run")
    attempt(hang, 70, output_dir="run", on_stall="abort", abort_seconds=0)
    attempt(output_dir="run")


def killed_after_its_notice():
    signal.signal(signal.SIGTERM, lambda *_: kill_after(lambda own: own["signal"]))
    attempt(terminate, 40, output_dir="run")


def requeued_with_default_folders():
    os.environ["SLURM_JOB_ID"] = "7"
    attempt(terminate, 20)
    os.environ["SLURM_JOB_ID"] = "8"
    attempt(terminate, 10)
    os.environ["SLURM_JOB_ID"] = "7"
    attempt()


if __name__ == "__main__":
    Output.heartbeat_seconds = 0.1
    signals.LAST_WORDS_SECONDS = 60  # For a loaded machine.
    final_report._conclude = lambda *_: None
    fork_each(
        [killed_and_aborted, preempted, killed_after_its_notice, requeued_with_default_folders]
    )
