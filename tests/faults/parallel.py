"""Faults in real jobs of four ranks under each kind of parallelism, and their verdicts' grades."""

import json
from pathlib import Path
from typing import NamedTuple

from stepwatch.formats.stall_report import StallReport
from tests.support.ranks import run_ranks

WORLD_SIZE = 4
FAULTY_STEP = 6
LAYOUTS = ("DDP", "FSDP2", "tensor", "pipeline", "FSDP2+tensor", "pipeline+FSDP2")
_CAUSES = {"collective": "mismatch", "kernel": "device"}


class Case(NamedTuple):
    """`how` is the place of a hang, or "collective" for a lone one, or "kernel" for a long one."""

    layout: str
    how: str
    ranks: tuple[int, ...]

    @classmethod
    def parse(cls, name):
        layout, how, ranks = name.split("/")
        return cls(layout, how, tuple(map(int, ranks)))

    def __str__(self):
        return f"{self.layout}/{self.how}/{''.join(map(str, self.ranks))}"

    @property
    def place(self):
        return {"collective": "forward", "kernel": "start"}.get(self.how, self.how)

    def grade(self, report):
        if report is None or set(report.culprits) < set(self.ranks):
            return "undecided"
        expected = _CAUSES.get(self.how, "hang"), self.ranks, FAULTY_STEP
        return (
            "right" if (report.cause, report.culprits, report.train_step) == expected else "wrong"
        )


def cases_of(layout):
    alone = [(rank,) for rank in range(WORLD_SIZE)]
    cases = [
        Case(layout, how, ranks) for how in ("forward", "backward", "collective") for ranks in alone
    ]
    return cases + [Case(layout, "start", ranks) for ranks in ((0, 3), (1, 2))]


def verdicts_on(cases, root, device="cpu", timeout=400):
    """Each case's first report, or None."""
    arguments = ["-m", "tests.faults.parallel_job", root, device, *cases]
    run_ranks(arguments, WORLD_SIZE, cwd=root, timeout=timeout)
    files = (
        min(Path(root, str(at)).glob("stalls/*.json"), default=None) for at in range(len(cases))
    )
    reports = (file and StallReport.from_dict(json.loads(file.read_text())) for file in files)
    return dict(zip(cases, reports, strict=True))
