"""Hangs and lone collectives in real jobs of four ranks, with each rank in turn as the culprit."""

import argparse
import tempfile
from collections import Counter

from tests.faults.parallel import LAYOUTS, cases_of, verdicts_on

GRADES = ("right", "undecided", "wrong")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", metavar="LAYOUT", help=", ".join(LAYOUTS))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    arguments, wrong = parser.parse_args(), 0
    print(f"{'layout':<16}", *(f"{grade:>10}" for grade in GRADES))
    for layout in arguments.layouts or LAYOUTS:
        with tempfile.TemporaryDirectory() as root:
            found = verdicts_on(cases_of(layout), root, arguments.device)
        counts = Counter(case.grade(report) for case, report in found.items())
        print(f"{layout:<16}", *(f"{counts[grade]:>10}" for grade in GRADES), flush=True)
        for case, report in found.items():
            if case.grade(report) != "right":
                print(f"  {case}, {case.grade(report)}: {report and report.message}")
        wrong += counts["wrong"]
    raise SystemExit(wrong > 0)


if __name__ == "__main__":
    main()
