"""What the adapters tell a monitor and a profiler of the same loop."""

from importlib import import_module

import pytest

from stepwatch.callbacks import ScheduledProfiler
from stepwatch.callbacks.monitor.base import BaseMonitor

pytestmark = pytest.mark.usefixtures("no_faults", "without_reports")


def lightning(callbacks):
    from tests.support.training import TinyModel, loader, quiet_trainer

    quiet_trainer(callbacks=callbacks, max_epochs=1).fit(TinyModel(), loader(2))


def keras(callbacks):
    from tests.integrations.keras.common import fit, rows, tiny_model

    fit(tiny_model(), rows(2), callbacks)


def transformers(callbacks):
    from tests.integrations.transformers.common import Rows, tiny_trainer

    tiny_trainer(callbacks, Rows(2)).train()


def loop(callbacks):
    from stepwatch.integrations.loop import track

    with track(*callbacks) as run:
        list(run.train(range(2)))


@pytest.mark.parametrize("train", [lightning, keras, transformers, loop])
def test_the_callbacks_of_one_loop_name_one_owner_and_the_next_loop_another(train, monkeypatch):
    train([])  # Skips the test where the framework is missing.
    adapter, owners = import_module(f"stepwatch.integrations.{train.__name__}"), []
    for kind in (BaseMonitor, ScheduledProfiler):
        monkeypatch.setattr(kind, "begin_run", lambda _, loop, setup: owners.append(loop.owner))
    callbacks = [adapter.TimeMonitor(), adapter.ScheduledProfiler()]
    train(callbacks)
    train(callbacks)
    first, same, second, also_second = owners
    assert first is same
    assert second is also_second
    assert first is not second
