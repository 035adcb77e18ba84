"""`stepwatch run`: an unchanged script, watched from its first line."""

import argparse
import os
import sys
from types import ModuleType

from stepwatch.common.formatting import printable
from stepwatch.integrations.unchanged.attach import attach

_OPTIONS = {
    "stall_seconds": (float, "SECONDS"),
    "stall_factor": (float, "FACTOR"),
    "grace_seconds": (float, "SECONDS"),
    "abort_seconds": (float, "SECONDS"),
    "log_seconds": (float, "SECONDS"),
    "on_stall": (str, "log|abort"),
    "output_dir": (str, "FOLDER"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for name, (kind, metavar) in _OPTIONS.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=f"TimeMonitor's {name}")
    add("--steps", type=int, metavar="N", help="the optimizer steps of a plain script, for its ETA")
    add("script", metavar="SCRIPT", help="a Python file")
    add("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="the script's own")


def run(arguments: argparse.Namespace) -> int:
    given = {name: getattr(arguments, name) for name in _OPTIONS}
    try:
        with open(arguments.script, "rb") as file:
            source = file.read()
        options = {name: value for name, value in given.items() if value is not None}
        loop = attach(options, arguments.steps)
    except (OSError, ValueError) as error:
        print(f"stepwatch: {printable(str(error))}", file=sys.stderr)
        return 2
    # Not runpy: multiprocessing and exit handlers need the script to stay `__main__`.
    main = sys.modules["__main__"] = ModuleType("__main__")
    path = main.__file__ = os.path.abspath(arguments.script)
    sys.argv, sys.path[0] = [arguments.script, *arguments.arguments], os.path.dirname(path)
    with loop:
        exec(compile(source, path, "exec"), vars(main))
    return 0
