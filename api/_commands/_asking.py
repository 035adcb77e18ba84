"""What the commands that ask a running job have in common."""

import argparse
from typing import TypeVar

from stepwatch.common.arguments import number, optional_folder
from stepwatch.common.errors import InputError
from stepwatch.formats.run_folder import RunFolder
from stepwatch.runtime.run.requests import Subject, ask

_Answer = TypeVar("_Answer")


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="the run folder: a path or fsspec URL")
    parser.add_argument(
        "--timeout",
        type=float,
        default=60.0,
        metavar="SECONDS",
        help="how long to wait for the job's answer (default: 60)",
    )


def ask_job(arguments: argparse.Namespace, subject: Subject[_Answer]) -> _Answer:
    try:
        optional_folder("RUN_DIR", arguments.run_dir)
        seconds = number("--timeout", arguments.timeout, above=True)
    except ValueError as error:
        raise InputError(str(error)) from None
    return ask(RunFolder(arguments.run_dir), subject, seconds)
