import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from stepwatch.common.processes import state_of
from stepwatch.common.side_process import SideProcessError
from stepwatch.runtime.run import helper as module
from stepwatch.runtime.run.helper import Helper
from tests.support.ranks import Process
from tests.support.waiting import wait_until


def is_running(pid):
    return state_of(pid) != "dead"


@pytest.mark.parametrize("adopts_orphans", [False, True])
def test_the_worker_outlasts_errors_and_its_own_death_and_ends_with_the_run(
    adopts_orphans, monkeypatch
):
    monkeypatch.setattr(module, "_adopts_orphans", lambda: adopts_orphans)
    monkeypatch.setattr(Helper, "_shared", None)
    helper = Helper.share()
    try:
        first = helper.call(os.getpid)
        assert (psutil.Process(first).ppid() == os.getpid()) == adopts_orphans
        assert helper.call(print, "this must not spoil the replies") is None
        with pytest.raises(SideProcessError, match="ValueError: invalid literal"):
            helper.call(int, "x")
        assert helper.call(os.getpid) == first != os.getpid()
        with pytest.raises(SideProcessError, match="its process ended"):
            helper.call(os._exit, 3)
        processes = {helper.call(os.getpid), helper.call(os.getppid)} - {os.getpid()}
    finally:
        helper.release()

    wait_until(lambda: not any(map(is_running, processes)))
    with pytest.raises(SideProcessError, match="the run is over"):
        helper.call(os.getpid)


KILLED = """
import os, tempfile, time
from stepwatch.runtime.run.helper import Helper

import json, pickle, select  # The job has its own before the impostors appear.
for name in ("json", "pickle", "select", "statistics"):
    open(f"{name}.py", "w").write("open('ran', 'w')")
helper = Helper.share()
helper.call(tempfile.mkdtemp)
helper.call(exec, "import statistics; statistics.mean")
print("ready", helper.call(os.getpid), helper.call(os.getppid), flush=True)
time.sleep(200)
"""


def test_it_imports_nothing_from_the_working_folder_and_cleans_up_after_a_kill(tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    with Process([sys.executable, "-c", KILLED], env={"TMPDIR": str(scratch)}) as job:
        wait_until(lambda: "ready" in job.output or not job.running)
        ours = [int(word) for word in job.output.split()[1:]]
        assert list(scratch.iterdir())
        for pid in ours:
            os.kill(pid, signal.SIGUSR1)  # As SLURM sends it to a whole job.
        job.signal(signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, ours)))
    assert (list(scratch.iterdir()), Path("ran").exists()) == ([], False)
