import logging
import os

import pytest

from tests.support.needs import need_public_data
from tests.support.ranks import QUIET_ENVIRONMENT

os.environ.update(QUIET_ENVIRONMENT)
os.environ.setdefault("KERAS_BACKEND", "torch")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def _own_folder_and_fresh_run(tmp_path, monkeypatch):
    """Default run folders land in the test's folder, and no test joins another's run."""
    from stepwatch.common import log
    from stepwatch.runtime.run import run

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "_open_runs", [])
    log.forget_warnings()


class Lines(logging.Handler):
    """What the logger `stepwatch` has said, from any thread."""

    def __init__(self):
        super().__init__()
        self.lines = []
        self.warnings = []

    def emit(self, record):
        self.lines.append(record.getMessage())
        if record.levelno >= logging.WARNING:
            self.warnings.append(record.getMessage())

    def having(self, text):
        return [line for line in self.lines if text in line]

    @property
    def text(self):
        return "\n".join(self.lines)


@pytest.fixture
def log():
    from stepwatch.common.log import logger

    lines = Lines()
    logger.addHandler(lines)
    yield lines
    logger.removeHandler(lines)


@pytest.fixture
def no_faults(log):
    """Fail the test if the guard swallowed an error."""
    yield
    assert log.having("; training goes on") == []


@pytest.fixture
def without_reports(monkeypatch):
    """Writing report.html takes longer than most runs in these tests."""
    monkeypatch.setattr("stepwatch.callbacks.final_report._conclude", lambda *_: None)


@pytest.fixture(scope="session")
def real_traces():
    return need_public_data("traces")
