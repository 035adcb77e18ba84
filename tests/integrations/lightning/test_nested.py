import json
from pathlib import Path

import lightning.pytorch as pl

from stepwatch import DistProfiler, TimeMonitor
from tests.support.training import TinyModel, loader, quiet_trainer


def test_a_trainer_inside_a_callback_is_a_run_of_its_own(no_faults):
    outer, phases = TimeMonitor(), []

    def fit(who, monitor, *more):
        callbacks = [monitor, DistProfiler(metadata={"who": who}), *more]
        quiet_trainer(callbacks=callbacks, max_epochs=1).fit(TinyModel(), loader(12))

    class Look(pl.Callback):
        def on_train_batch_end(self, *_):
            phases.append(outer.progress.phase)

    class Probe(pl.Callback):
        def on_train_epoch_end(self, *_):
            fit("inner", TimeMonitor(), Look())

    fit("outer", outer, Probe())

    analyses = [json.loads(path.read_text()) for path in sorted(Path().rglob("analysis.json"))]
    whose = [[window["metadata"]["who"] for window in each["windows"]] for each in analyses]
    assert (whose, set(phases)) == ([["outer"], ["inner"]], {"nested run"})
