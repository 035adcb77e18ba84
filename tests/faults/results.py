"""Runs faults in a real job of three processes, and says whether each was judged rightly."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from stepwatch.formats.stall_report import StallReport
from stepwatch.runtime.stalls.abort import ABORT_STATUS
from tests.faults.traps import WORLD_SIZE, Fault
from tests.support.ranks import Ranks

QUICK = ("data", "loader worker", "backward", "GIL", "frozen store host", "loader ends early")


@dataclass
class Result:
    fault: Fault
    folder: Path
    logs: list[str]
    statuses: list[int]

    @property
    def sprung(self):
        return (self.folder / "sprung").stat().st_mtime

    def events(self, *kinds):
        """All ranks' events since the fault was sprung, in order."""
        files = self.folder.glob("events/*/rank-*.jsonl")
        every = (json.loads(line) for file in files for line in file.read_text().splitlines())
        found = (each for each in every if each["kind"] in kinds and each["time"] > self.sprung)
        return sorted(found, key=lambda each: each["time"])

    @property
    def finding(self):
        kind = self.fault.cause if self.fault.is_of_pace else "culprit"
        return next(iter(self.events(kind)), None)

    @property
    def report(self):
        return StallReport.from_dict(json.loads((self.folder / self.finding["report"]).read_text()))

    @property
    def is_right(self):
        fault, finding = self.fault, self.finding
        if fault.cause is None:
            return not self.events("stall") and not any("STALL" in log for log in self.logs)
        if finding is None or not all(text in finding["message"] for text in fault.says):
            return False
        if fault.is_of_pace:
            named = [each["culprit"] for each in self.events("straggler")]
            return tuple(named) == fault.culprits
        frozen = fault.ranks if fault.how == "freeze" else ()
        ended = all(
            status == (-9 if rank in frozen else ABORT_STATUS)
            for rank, status in enumerate(self.statuses)
            if rank in frozen or not (fault.cause == "left" and rank in fault.ranks)
        )
        said_once = sum(log.count("STALL culprit") for log in self.logs) == 1
        blamed = (self.report.cause, self.report.culprits) == (fault.cause, fault.culprits)
        return blamed and said_once and (ended or not fault.aborts)


def run_job(faults, root, timeout=400):
    """Run the faults in turn in one job. Only the last may be one that ends it."""
    arguments = ["-m", "tests.faults.job", root, *(fault.name for fault in faults)]
    with Ranks(arguments, WORLD_SIZE, hosted=False, cwd=root) as ranks:
        outcomes = ranks.wait(timeout)
    statuses = [outcome.status for outcome in outcomes]
    assert faults[-1].aborts or not any(statuses), "\n".join(each.output for each in outcomes)
    parts = [re.split(r"^== (.*)\n", outcome.output, flags=re.M) for outcome in outcomes]
    logs = [dict(zip(part[1::2], part[2::2], strict=True)) for part in parts]
    results = {}
    for fault in faults:
        own = [log.get(fault.name, "") for log in logs]
        if fault is faults[-1]:
            own = [text + log.get("the end", "") for text, log in zip(own, logs, strict=True)]
        results[fault.name] = Result(fault, Path(root, fault.name), own, statuses)
    return results
