import pytest

from stepwatch.common.guard import guarded, shielded
from tests.support.ranks import run_python

SCRIPT = """
import logging, sys
from stepwatch.common.log import info

info("unconfigured")
logging.basicConfig(format="mine %(message)s")
info("configured")
logging.root.handlers[0].setLevel(logging.ERROR)
info("filtered by the root's handler")
logging.basicConfig(filename="job.log", format="%(message)s", force=True)
info("to a file \\x1b[2J")
logging.getLogger("stepwatch").setLevel(logging.WARNING)
info("silenced")
"""


def test_a_line_reaches_the_console_once_however_logging_is_configured(tmp_path):
    assert run_python(["-c", SCRIPT]).output.splitlines() == [
        "stepwatch: unconfigured",
        "mine stepwatch: configured",
        "stepwatch: filtered by the root's handler",
        r"stepwatch: to a file \x1b[2J",
    ]
    assert (tmp_path / "job.log").read_text() == "stepwatch: to a file \\x1b[2J\n"


BESIDE_BARS = """
from tqdm import tqdm
from stepwatch.common.log import info

with tqdm(total=2, bar_format="bar"):
    info("beside a bar")
with open("bar.txt", "w") as file, tqdm(total=2, file=file), tqdm(total=2, disable=True):
    info("with bars elsewhere")
"""


def test_a_line_is_not_appended_to_a_progress_bar():
    lines = run_python(["-c", BESIDE_BARS]).output.strip().splitlines()
    assert lines == ["bar", "stepwatch: beside a bar", "", "bar", "stepwatch: with bars elsewhere"]


def test_a_repeated_fault_costs_one_warning_that_names_the_cause(log):
    for attempt in range(3):
        with shielded("writing"):
            raise OSError(f"disk full, try {attempt}")
    assert log.lines == ["stepwatch: writing failed (OSError: disk full, try 0); training goes on"]


def test_a_guarded_hook_swallows_errors_but_not_an_interrupt(log):
    @guarded
    def hook(error):
        raise error

    assert hook(KeyError("x")) is None
    assert len(log.having("hook failed (KeyError")) == 1
    with pytest.raises(KeyboardInterrupt):
        hook(KeyboardInterrupt())
