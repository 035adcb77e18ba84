"""Seeded layouts and faults on simulated GPUs: how many verdicts are right, undecided and wrong."""

import argparse
from collections import Counter

from tests.nccl.jobs import FAULTS, random_job
from tests.nccl.monitored import diagnosed, watch

WAYS = {
    "live": lambda job: watch(job)[0],
    "whole dumps": diagnosed,
    "unfinished entries": lambda job: diagnosed(job, only_active=True),
}
GRADES = ("right", "undecided", "wrong")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=700)
    parser.add_argument("--first", type=int, default=20_000, help="the first job's seed")
    parser.add_argument("--show", choices=GRADES, default="wrong", help="print these verdicts")
    arguments = parser.parse_args()
    counts = Counter()
    for job in map(random_job, range(arguments.first, arguments.first + arguments.jobs)):
        for way, verdict_on in WAYS.items():
            report = verdict_on(job)
            grade = job.grade(report)
            counts[way, job.fault, grade] += 1
            if grade == arguments.show:
                print(way, job, report and report.message, sep="\n  ")
    print(f"{' / '.join(GRADES):<26}", *(f"{way:>20}" for way in WAYS))
    for fault in FAULTS:
        cells = (" / ".join(str(counts[way, fault, grade]) for grade in GRADES) for way in WAYS)
        print(f"{fault:<26}", *(f"{cell:>20}" for cell in cells))
    raise SystemExit(any(grade == "wrong" for _, _, grade in counts))


if __name__ == "__main__":
    main()
