"""`stepwatch trigger`: make a running job record one profile window."""

import argparse

from stepwatch._commands._asking import add_job_arguments, ask_job
from stepwatch.common.formatting import printable
from stepwatch.runtime.profiling.schedule import step_range
from stepwatch.runtime.run.requests import TRIGGERS

add_arguments = add_job_arguments


def run(arguments: argparse.Namespace) -> int:
    answer = ask_job(arguments, TRIGGERS)
    steps = step_range(answer.steps[0], answer.steps[-1])
    print(f"stepwatch: the job will record {steps} into {printable(answer.folder)}")
    return 0
