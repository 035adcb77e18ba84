"""`stepwatch probe`: is it my job, or the machine?"""

import argparse
import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import msgspec
import psutil

from stepwatch.common.errors import InputError
from stepwatch.common.formatting import printable
from stepwatch.formats.probe import ProbeResult
from stepwatch.probe.sizes import MIB
from stepwatch.probe.tables import print_probe
from stepwatch.reports.export.target import folder_and_name
from stepwatch.reports.terminal.console import Terminal

SOMETHING_STANDS_OUT = 1
COULD_NOT_MEASURE = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "For several ranks: torchrun --nproc-per-node 8 -m stepwatch probe"
    add = parser.add_argument
    add("--json", action="store_true", help="print the result as JSON, and nothing else")
    add("-o", "--output", metavar="FILE", help="also save the JSON, for `analyze --probe FILE`")
    add("--check", action="store_true", help="exit with status 1 if a rank or link stands out")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="default: a GPU, if any")
    add("--seconds", type=float, default=25.0, help="roughly how long to measure (default: 25)")
    add("--largest-mib", type=int, metavar="N", help="largest buffer (default: 64; 1024 on a GPU)")
    add(
        "--timeout",
        type=float,
        default=180.0,
        metavar="SECONDS",
        help="how long to wait for a rank that does not answer (default: 180)",
    )


def run(arguments: argparse.Namespace) -> int:
    for option in ("seconds", "largest_mib", "timeout"):
        value = getattr(arguments, option)
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"--{option.replace('_', '-')} must be above 0, not {value:g}")
    if arguments.output is not None and os.environ.get("RANK", "0") == "0":
        folder_and_name(arguments.output)  # A bad name is refused before the measuring.
    largest = arguments.largest_mib and arguments.largest_mib * MIB
    if largest and 2 * largest > psutil.virtual_memory().total:
        raise InputError(f"--largest-mib {arguments.largest_mib}: two such buffers exceed memory")
    # These import torch, which neither --help nor a bad option should wait for.
    from stepwatch.probe.job import joined_job
    from stepwatch.probe.measure import run_probe

    def announce(stage: str) -> None:
        if job.rank == 0:
            print(f"stepwatch: measuring {stage}", file=sys.stderr)

    try:
        with ExitStack() as stack:
            with _stdout_to_stderr():
                job = stack.enter_context(joined_job(arguments.device, arguments.timeout))
                result = run_probe(job, arguments.seconds, largest, announce)
            if job.rank == 0:
                _deliver(result, arguments)
            # torchrun ends all ranks when one exits with an error, so rank 0 prints first.
            job.longest(0.0)
    except RuntimeError as error:
        rank = os.environ.get("RANK", "0")
        cause = printable(str(error).strip().partition("\n")[0])
        print(f"stepwatch: the probe failed on rank {rank}: {cause}", file=sys.stderr)
        return COULD_NOT_MEASURE
    return SOMETHING_STANDS_OUT if arguments.check and result.findings else 0


def _deliver(result: ProbeResult, arguments: argparse.Namespace) -> None:
    content = msgspec.json.encode(result) + b"\n"
    if arguments.json:
        sys.stdout.buffer.write(content)
    else:
        print_probe(Terminal(), result)
    sys.stdout.flush()
    if arguments.output is not None:
        folder, name = folder_and_name(arguments.output)
        folder.write_bytes(name, content)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Gloo and NCCL print to stdout from C++, which would spoil the JSON."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(original, 1)
        os.close(original)
