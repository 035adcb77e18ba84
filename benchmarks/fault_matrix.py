"""Plants faults in real three-process jobs, and checks who is blamed and how soon.

The times to an alert and to a verdict are counted from the moment the limit was reached. For a
fault of pace, the time is counted from the fault's first step.
"""

import argparse
import tempfile

from tests.faults.results import QUICK, run_job
from tests.faults.traps import BY_NAME, FAULTS, GRACE_SECONDS, STALL_SECONDS


def jobs_for(faults):
    passing = [fault for fault in faults if not fault.aborts]
    ending = [[fault] for fault in faults if fault.aborts]
    return [passing + ending[0], *ending[1:]] if ending else [passing]


def row(result):
    fault, finding = result.fault, result.finding
    limit = GRACE_SECONDS if fault.batch == 0 else STALL_SECONDS
    start = result.sprung + (0 if fault.is_of_pace else limit)
    alert = next(iter(result.events("stall")), None)
    alert_after, verdict_after = (
        f"{event['time'] - start:.2f}" if event else "-" for event in (alert, finding)
    )
    steps = finding["train_step"] - fault.batch if finding and fault.is_of_pace else "-"
    culprit = ",".join(map(str, fault.culprits)) or "none" if fault.cause else "no alert"
    right = "yes" if result.is_right else "NO"
    return f"{fault.name:<24}{culprit:>9}{right:>7}{alert_after:>9}{verdict_after:>11}{steps:>7}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--logs", action="store_true", help="print each job's log too")
    parser.add_argument("names", nargs="*", metavar="FAULT", help=", ".join(BY_NAME))
    arguments = parser.parse_args()
    names = arguments.names or (QUICK if arguments.quick else BY_NAME)
    print(f"{'fault':<24}{'culprit':>9}{'right':>7}{'alert s':>9}{'verdict s':>11}{'steps':>7}")
    wrong = 0
    for job in jobs_for([fault for fault in FAULTS if fault.name in names]):
        with tempfile.TemporaryDirectory() as root:
            for result in run_job(job, root).values():
                print(row(result), flush=True)
                wrong += not result.is_right
                if arguments.logs or not result.is_right:
                    print(*result.logs, f"exit statuses: {result.statuses}", sep="\n")
    raise SystemExit(wrong > 0)


if __name__ == "__main__":
    main()
