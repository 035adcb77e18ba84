"""`stepwatch watch`: follow a running job through its run folder."""

import argparse
import math
import time
from collections.abc import Iterator

from stepwatch.common.errors import InputError
from stepwatch.reports.terminal.console import Terminal
from stepwatch.reports.terminal.follower import Follower, Sight
from stepwatch.reports.terminal.live import print_lines, show_screen

_TERMINAL_SECONDS = 1.0
_PIPE_SECONDS = 5.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="RUN_DIR", help="a run folder, or a folder of them for the newest run")
    add("--once", action="store_true", help="show the present state and exit")
    add(
        "--interval",
        type=float,
        metavar="SECONDS",
        help="time between looks (default: 1 on a terminal, 5 when piped)",
    )
    parser.epilog = "The exit status is 1 if the job failed, was interrupted or is dead."


def run(arguments: argparse.Namespace) -> int:
    console = Terminal()
    is_screen = console.file.isatty() and not console.is_dumb_terminal
    interval = arguments.interval
    if interval is None:
        interval = _TERMINAL_SECONDS if is_screen else _PIPE_SECONDS
    if not 0 < interval < math.inf:
        raise InputError(f"--interval must be a number of seconds above 0, not {interval:g}")
    sights = _sights(Follower(arguments.folder), interval, arguments.once)
    last = show_screen(console, sights) if is_screen else print_lines(sights)
    return 1 if last.condition in ("failed", "interrupted", "dead") else 0


def _sights(follower: Follower, interval: float, once: bool) -> Iterator[Sight]:
    while True:
        sight = follower.look(is_final=once)
        yield sight
        if sight.is_last:
            return
        time.sleep(interval)
