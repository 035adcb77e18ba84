"""The command line: picks a command, and turns unusable input into one line and status 2."""

import argparse
import codecs
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from stepwatch import __version__
from stepwatch.common.errors import InputError
from stepwatch.common.formatting import printable

COMMANDS = {
    "demo": "train a small model on two CPU ranks, with a slow loader and a hang",
    "run": "run an unchanged script, watched from its first line",
    "analyze": "split the communication in profiler traces into transfer and waiting",
    "report": "write report.html from a run folder or from traces",
    "watch": "follow a running job in the terminal",
    "stacks": "show where every rank of a running job is now",
    "diagnose": "name the culprit of a hang from flight recorder dumps",
    "trigger": "make a running job record one profile window",
    "probe": "measure the machine: memory, compute and the links between ranks",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = _parser(words[0] if words else "").parse_args(words)
    if words[0] == "run":  # The script's output and its errors are its own.
        return int(arguments.run(arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):
        codecs.register_error("stepwatch", _stand_in)
        sys.stdout.reconfigure(errors="stepwatch")
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader of our output has gone (`| head`); the flush at exit must not complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (InputError, OSError) as error:
        print(f"stepwatch: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status


def _stand_in(error: UnicodeError) -> tuple[str, int]:
    """For a character that the output's encoding lacks."""
    assert isinstance(error, UnicodeEncodeError)
    return "u" if error.object[error.start] == "µ" else "?", error.start + 1


def _parser(chosen: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stepwatch", description="Progress, hangs, stragglers and communication of training."
    )
    parser.add_argument("--version", action="version", version=f"stepwatch {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        if name == chosen:  # No command pays for another's imports.
            module = import_module(f"stepwatch._commands.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser
