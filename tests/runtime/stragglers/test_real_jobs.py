"""Four real ranks on gloo, in each layout and with each cause, and the same jobs healthy."""

import re

import pytest

from tests.support.needs import is_older
from tests.support.ranks import ROOT, run_ranks

HEAVY_STAGE = "IMBALANCE: stage 1, ranks 2-3, works ", "heavier stage 1"
STRAGGLER = "STRAGGLER: rank 1, ", "rank 1 slow in "
# A mesh's groups keep their names to the end of the process, so the named pipeline comes last.
JOBS = {
    "ddp:healthy": None,
    "ddp:straggler": STRAGGLER,
    "ddp:turns": ("IMBALANCE: ranks take turns, ", "ranks taking turns"),
    "ddp:gc": ("PAUSES: garbage collection, ", "garbage collection"),
    "ddp:loader": ("PAUSES: waits for the loader, ", "waits for the loader"),
    "ddp:restart": ("PAUSES: the loader's restart in each epoch, ", "the loader's restart"),
    "ddp:checkpoint": ("PAUSES: checkpoints, ", "checkpoints"),
    "ddp:section": ("PAUSES: section upload, ", "section upload"),
    "tensor:healthy": None,
    "tensor:straggler": STRAGGLER,
    "own_pipeline:stage": HEAVY_STAGE,
}
if not is_older("torch", "2.6"):  # torch 2.4 has other interfaces for these, which need a GPU.
    JOBS |= {
        "fsdp:healthy": None,
        "fsdp:straggler": STRAGGLER,
        "pipeline:healthy": None,
        "pipeline:straggler": STRAGGLER,
        "pipeline:stage": HEAVY_STAGE,
    }
FINDING = re.compile(r"stepwatch: ((?:STRAGGLER|IMBALANCE|PAUSES|DATA-BOUND|SLOWDOWN): .*)")


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    job, folder = ROOT / "tests/runtime/stragglers/slow_jobs.py", tmp_path_factory.mktemp("slow")
    outcomes = run_ranks([job, folder, *JOBS], 4, cwd=folder, timeout=300)
    assert not [line for each in outcomes for line in each.having("training goes on")]
    parts = re.split(r"^== (.*)\n", outcomes[0].output, flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


@pytest.mark.parametrize("name", JOBS)
def test_a_job_gets_the_line_of_its_cause_and_no_other(logs, name):
    log = logs[name]
    print(log)
    if JOBS[name] is None:
        assert "fit finished" in log and not FINDING.findall(log)
        return
    (line, loss), [found] = JOBS[name], FINDING.findall(log)
    assert found.startswith(line) and "also slow" not in found
    losses, results = re.findall("stepwatch: .*", log)[-2:]
    assert "largest losses" in losses and loss in losses and "results in" in results
