"""`stepwatch trigger`: make a running job record one profile window."""

import argparse

from stepwatch.common.arguments import number, optional_folder
from stepwatch.common.errors import InputError
from stepwatch.common.formatting import printable
from stepwatch.formats.run_folder import RunFolder
from stepwatch.runtime.profiling.requests import request_window
from stepwatch.runtime.profiling.schedule import step_range


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="the run folder: a path or fsspec URL")
    parser.add_argument(
        "--timeout",
        type=float,
        default=60.0,
        metavar="SECONDS",
        help="how long to wait for the job's answer (default: 60)",
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        optional_folder("RUN_DIR", arguments.run_dir)
        seconds = number("--timeout", arguments.timeout, above=True)
    except ValueError as error:
        raise InputError(str(error)) from None
    answer = request_window(RunFolder(arguments.run_dir), seconds)
    steps = step_range(answer.steps[0], answer.steps[-1])
    print(f"stepwatch: the job will record {steps} into {printable(answer.folder)}")
    return 0
