import copy
import pickle
import pickletools
import zipfile

import lightning.pytorch as pl
import pytest
import torch

from stepwatch import DistProfiler, TimeMonitor
from tests.support.training import TinyModel, loader, quiet_trainer

pytestmark = pytest.mark.usefixtures("no_faults", "without_reports")


class Copier(pl.Callback):
    def __init__(self, make_copy, originals):
        self.make_copy, self.originals, self.copies = make_copy, originals, []

    def take(self, *_):
        self.copies.append(self.make_copy(self.originals))

    on_train_batch_end = on_validation_end = take


def through_pickle(value):
    content = pickle.dumps(value)
    assert b"TinyModel" not in content
    assert len(content) < 5000
    return pickle.loads(content)


@pytest.mark.parametrize("make_copy", [through_pickle, copy.deepcopy])
def test_a_copy_from_any_moment_keeps_the_progress_and_can_watch_another_run(make_copy, log):
    monitor = TimeMonitor(update_progress_callback=lambda percent: None)
    copier = Copier(make_copy, [monitor, DistProfiler(scheduled=False)])
    copier.take()
    trainer = quiet_trainer(callbacks=[*copier.originals, copier], max_epochs=1)
    trainer.fit(TinyModel(), loader(3), loader(1))
    copier.take()

    assert [each.get_progress() for each, _ in copier.copies] == [0, 25, 50, 75, 99.9, 100]
    twins = copier.copies[2]
    assert not twins[0].is_training
    quiet_trainer(callbacks=twins, max_epochs=1).fit(TinyModel(), loader(7))
    assert (twins[0].current_step, monitor.current_step) == (7, 4)
    assert log.warnings == []


def test_the_model_and_its_trainer_copy_in_mid_run():
    copies = []

    class Averaging(TinyModel):
        def on_train_epoch_end(self):
            copies.extend([copy.deepcopy(self), copy.deepcopy(self.trainer.optimizers)])

    quiet_trainer(callbacks=[TimeMonitor()], max_epochs=1).fit(Averaging(), loader(2))
    assert copies[0](torch.ones(4)).shape == (1,)


def test_a_checkpoint_holds_plain_values_only():
    callbacks = [TimeMonitor(), DistProfiler(scheduled=False), pl.callbacks.ModelCheckpoint(".")]
    trainer = quiet_trainer(callbacks=callbacks, max_epochs=1, enable_checkpointing=True)
    trainer.fit(TinyModel(), loader(3))
    path = callbacks[-1].best_model_path

    assert torch.load(path, weights_only=True)["stepwatch"]["format"] == 1
    with zipfile.ZipFile(path) as archive:
        (name,) = [name for name in archive.namelist() if name.endswith("data.pkl")]
        operations = pickletools.genops(archive.read(name))
        needed = {name.split()[0] for kind, name, _ in operations if kind.name == "GLOBAL"}
    assert {module.partition(".")[0] for module in needed} <= {"torch", "collections"}
    quiet_trainer(max_epochs=2).fit(TinyModel(), loader(3), ckpt_path=path)
