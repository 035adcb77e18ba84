"""What the commands that ask a running job have in common."""

import argparse
from itertools import chain
from typing import TypeVar

from stepwatch.common.arguments import number, optional_folder
from stepwatch.common.errors import InputError
from stepwatch.reports.load.run_record import default_folders_in, open_folder
from stepwatch.runtime.run.requests import Subject, ask

_Answer = TypeVar("_Answer")


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_dir",
        metavar="RUN_DIR",
        help="a run folder, or a folder of them for the newest run; a path or URL",
    )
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
    given = open_folder(arguments.run_dir)
    folders = chain([given], default_folders_in(given))
    listening = next((each for each in folders if each.exists(subject.heartbeat)), given)
    return ask(listening, subject, seconds)
