"""STEPWATCH=1, through the entry points of the installed package."""

import lightning.pytorch as pl
import pytest
import pytorch_lightning

from stepwatch import TimeMonitor
from tests.support.ranks import run_python
from tests.support.training import TinyModel, loader, quiet_trainer

pytestmark = pytest.mark.usefixtures("no_faults", "without_reports")


def monitors(trainer):
    return [callback for callback in trainer.callbacks if isinstance(callback, TimeMonitor)]


@pytest.fixture
def switched_on(monkeypatch):
    monkeypatch.setenv("STEPWATCH", "1")


@pytest.mark.parametrize("trainer_class", [pl.Trainer, pytorch_lightning.Trainer])
@pytest.mark.parametrize(("value", "count"), [("1", 1), ("0", 0), ("", 0)])
def test_the_variable_adds_a_monitor(trainer_class, value, count, monkeypatch):
    monkeypatch.setenv("STEPWATCH", value)
    assert len(monitors(quiet_trainer(trainer_class))) == count


def test_an_unchanged_script_reports(switched_on, log):
    quiet_trainer(max_epochs=1).fit(TinyModel(), loader(6))
    assert len(log.having("100.0% | epoch 1/1 | step 6/6")) == 1


def test_the_scripts_own_monitor_is_the_only_one(switched_on):
    own = TimeMonitor()
    assert monitors(quiet_trainer(callbacks=[own])) == [own]


def test_so_is_one_that_the_module_brings(switched_on):
    own = TimeMonitor()

    class Bringing(TinyModel):
        def configure_callbacks(self):
            return [own]

    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(Bringing(), loader(2))
    assert (monitors(trainer), own.get_progress()) == ([own], 100)


def test_unset_it_imports_next_to_nothing():
    code = (
        "import sys; from stepwatch._autostart import callbacks; "
        "print(callbacks(), *sorted(m for m in sys.modules if m.startswith('stepwatch.')))"
    )
    added, *modules = run_python(["-c", code], env={"STEPWATCH": ""}).output.split()
    assert added == "[]"
    assert modules == ["stepwatch._autostart", "stepwatch.formats", "stepwatch.formats.version"]
