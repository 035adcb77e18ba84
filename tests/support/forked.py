"""Runs a module's cases in processes of their own, forked after the imports to save seconds."""

import os
import signal
import sys
from pathlib import Path

from tests.support.ranks import Outcome, run_python

LIMIT_SECONDS = 120


def fork_each(cases, at_once=4):
    """For a `__main__`. A case runs in a folder of its name, to the interpreter's exit."""
    waiting, running = [case for case in cases if case.__name__ in sys.argv or not sys.argv[1:]], {}
    while waiting or running:
        if waiting and len(running) < at_once:
            case = waiting.pop(0)
            os.mkdir(case.__name__)
            if child := os.fork():
                running[child] = case.__name__
                continue
            os.chdir(case.__name__)
            log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(log, 1)
            os.dup2(log, 2)
            signal.alarm(LIMIT_SECONDS)
            case()
            print("the job went on")
            return
        child, status = os.wait()
        name = running.pop(child)
        Path(name, "status").write_text(f"{os.waitstatus_to_exitcode(status)}")


def run_cases(module, folder):
    """Each case's Outcome, by name."""
    run_python(["-m", module], cwd=folder, timeout=400)
    return {
        case.name: Outcome(int((case / "status").read_text()), (case / "log").read_text())
        for case in folder.iterdir()
    }
