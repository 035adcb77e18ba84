"""`stepwatch stacks`: where every rank of a running job is now."""

import argparse
import json

from stepwatch._commands._asking import add_job_arguments, ask_job
from stepwatch.analysis.hangs.report import is_of_training, ranks_text, stack_text
from stepwatch.runtime.run.requests import STACKS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument("--all", action="store_true", help="show every thread and every frame")
    parser.add_argument("--json", action="store_true", help="print the ranks and stacks as JSON")


def run(arguments: argparse.Namespace) -> int:
    report = ask_job(arguments, STACKS)
    if arguments.json:
        fields = report.to_dict()
        print(json.dumps({key: fields[key] for key in ("run_id", "ranks", "stacks")}, indent=1))
    else:
        shown = (stack for stack in report.stacks if arguments.all or is_of_training(stack))
        stacks = (stack_text(stack, fold=not arguments.all) for stack in shown)
        print(ranks_text(report.ranks), *stacks, sep="\n\n")
    return 0
