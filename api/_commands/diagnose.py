"""`stepwatch diagnose`: the culprit of a hang, from flight recorder dumps."""

import argparse
import json
import sys

from stepwatch.analysis.hangs.diagnose import diagnose
from stepwatch.analysis.hangs.report import log_text, ranks_text
from stepwatch.common.formatting import printable
from stepwatch.common.secrets import without_credentials


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="dumps, as pickles or JSON, or folders of them")
    add("--json", action="store_true", help="print the StallReport as JSON")


def run(arguments: argparse.Namespace) -> int:
    report, notes = diagnose(arguments.paths)
    for note in notes:
        print(printable(without_credentials(f"stepwatch: {note}")), file=sys.stderr)
    if arguments.json:
        print(json.dumps(report.to_dict(), indent=1))
    else:
        print(printable(report.message), log_text(report), "", ranks_text(report.ranks), sep="\n")
    return 0
