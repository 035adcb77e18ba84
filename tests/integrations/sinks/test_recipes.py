"""The manual's batch script, run by a real shell around stand-ins for SLURM's commands."""

import os
import re
from pathlib import Path

import pytest

from tests.support.needs import need_program
from tests.support.ranks import ROOT, Process


@pytest.mark.parametrize("options", [[], ["-eu"]])
@pytest.mark.parametrize(
    ("status", "restarts", "requeues"),
    [(0, None, False), (86, None, True), (137, "2", True), (1, "1", True), (86, "3", False)],
)
def test_the_slurm_recipe_keeps_the_jobs_status(options, status, restarts, requeues):
    (recipe,) = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/restarts.md").read_text(), re.S)
    Path("job.sh").write_text(recipe)
    for name, line in (("srun", f"exit {status}"), ("scontrol", 'echo scontrol "$@"')):
        Path(name).write_text(f"#!/bin/sh\n{line}\n")
        Path(name).chmod(0o755)
    env = {"PATH": f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    env |= {"SLURM_RESTART_COUNT": restarts} if restarts else {}
    with Process([need_program("bash"), *options, "job.sh"], env) as job:
        assert job.wait() == (status, "scontrol requeue 7\n" * requeues)
