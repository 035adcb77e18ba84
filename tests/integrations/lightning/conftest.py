import pytest

from stepwatch.callbacks import monitored_run


@pytest.fixture
def without_reports(monkeypatch):
    """Writing report.html takes longer than most of these runs."""
    monkeypatch.setattr(monitored_run, "close_run", lambda run: run.close())
