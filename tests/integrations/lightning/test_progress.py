"""Situations in which other tools show a wrong percentage."""

import pytest
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from stepwatch import TimeMonitor
from tests.integrations.adapters import on_fake_clock, wait_for_our_threads_to_end
from tests.integrations.lightning.watching import ShorterThanItSays, Watcher, unsized
from tests.support.training import TinyModel, loader, quiet_trainer

pytestmark = pytest.mark.usefixtures("no_faults", "without_reports")


def fit(train, validation=None, model=None, monitor=None, also=(), ckpt_path=None, **options):
    watcher = Watcher(monitor or TimeMonitor())
    watcher.trainer = quiet_trainer(
        callbacks=[watcher.monitor, watcher, *also],
        enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in also),
        **options,
    )
    watcher.trainer.fit(model or TinyModel(), train, validation, ckpt_path=ckpt_path)
    assert (watcher.monitor.get_progress(), watcher.monitor.progress.state) == (100, "finished")
    return watcher


def totals(watcher):
    return [each.steps for each in watcher.seen]


def test_a_resume_in_mid_epoch_starts_at_its_share_with_an_eta_from_new_steps():
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=14, save_top_k=-1)
    fit(loader(10), also=[saver], max_epochs=2)
    monitor = TimeMonitor()
    clock = on_fake_clock(monitor)
    two_seconds = LambdaCallback(on_before_backward=lambda *_: clock.advance(2))

    watcher = fit(
        loader(10), None, None, monitor, [two_seconds], ckpt_path="step=14.ckpt", max_epochs=2
    )

    start = watcher.at_start
    assert (start.percent, start.steps, start.eta_seconds) == (70, 20, None)
    assert [each.eta_seconds for each in watcher.seen[:6]] == [10, 8, 6, 4, 2, 0]


def test_two_epochs_done_and_resumed_for_four_go_from_50_to_100():
    fit(loader(5), loader(2), max_epochs=2).trainer.save_checkpoint("two.ckpt")
    percents = []
    monitor = TimeMonitor(update_progress_callback=percents.append)
    fit(loader(5), loader(2), monitor=monitor, ckpt_path="two.ckpt", max_epochs=4)
    assert (percents[0], percents[-1], monitor.total_steps) == (50, 100, 28)


def test_resuming_a_finished_run_ends_at_100():
    fit(loader(2), max_epochs=1).trainer.save_checkpoint("done.ckpt")
    assert fit(loader(2), ckpt_path="done.ckpt", max_epochs=1).seen == []


def test_an_unsized_loader_goes_by_max_steps():
    watcher = fit(unsized(50), max_steps=20)
    assert watcher.percents[:19] == pytest.approx(range(5, 100, 5))
    assert watcher.seen[9].eta_seconds > 0


def test_an_unsized_loader_is_measured_in_the_first_epoch_and_remembered_in_checkpoints():
    watcher = fit(unsized(4), max_epochs=3)
    assert watcher.percents[:4] == [None] * 4
    assert totals(watcher)[4:] == [12] * 8
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=6, save_top_k=-1)
    fit(unsized(4), also=[saver], max_epochs=3)
    assert fit(unsized(4), ckpt_path="step=6.ckpt", max_epochs=3).at_start.percent == 50


def test_the_num_arguments_give_an_unsized_run_its_length():
    monitor = TimeMonitor(num_train_steps=4, num_val_steps=2)
    assert set(totals(fit(unsized(4), unsized(2), monitor=monitor, max_epochs=2))) == {12}


def test_the_limit_that_comes_first_is_the_total():
    assert totals(fit(loader(1000), max_steps=10, max_epochs=3)) == [10] * 10


def test_accumulation_that_is_longer_than_an_epoch():
    assert totals(fit(loader(3), accumulate_grad_batches=8, max_steps=4)) == [12] * 12


def test_a_loader_that_is_shorter_than_it_says_corrects_the_total():
    watcher = fit(DataLoader(ShorterThanItSays(4, claims=10), batch_size=None), max_epochs=3)
    assert totals(watcher) == [30] * 4 + [12] * 8


def test_both_validation_loaders_count_and_the_sanity_check_does_not():
    watcher = fit(loader(4), [loader(2), loader(3)], max_epochs=2, num_sanity_val_steps=2)
    assert (watcher.at_start.step, totals(watcher)) == (0, [18] * 18)


def test_two_manual_optimizers_use_up_max_steps_twice_as_fast():
    class Adversarial(TinyModel):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.manual_backward(super().training_step(batch, batch_idx))
                optimizer.step()

        def configure_optimizers(self):
            return [TinyModel.configure_optimizers(self) for _ in range(2)]

    assert totals(fit(loader(50), model=Adversarial(), max_steps=12)) == [6] * 6


def test_early_stopping_ends_at_100():
    class Flat(TinyModel):
        def validation_step(self, batch, batch_idx):
            self.log("loss", 1.0)

    watcher = fit(loader(2), loader(1), Flat(), also=[EarlyStopping("loss")], max_epochs=50)
    assert max(watcher.percents) < 10
    assert watcher.monitor.total_steps == len(watcher.seen)


def test_max_time_bounds_the_eta():
    stop = LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", 1))
    watcher = fit(loader(6), also=[stop], max_epochs=10**9, max_time={"hours": 1})
    assert all(0 < each.eta_seconds <= 3600 for each in watcher.seen)


def test_a_batch_that_the_module_skips_ends_its_epoch():
    class Skips(TinyModel):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    assert fit(loader(6), model=Skips(), max_epochs=3).monitor.progress.train_step == 9


def test_tuning_is_no_progress_and_each_run_reports_cleanly(log):
    updates, model = [], TinyModel()
    model.lr = 0.01
    monitor = TimeMonitor(sinks=[updates.append])
    trainer = quiet_trainer(callbacks=[monitor], max_epochs=1)
    Tuner(trainer).lr_find(model, loader(8), num_training=20)
    assert not log.having("%")
    updates.clear()

    trainer.fit(model, loader(8))
    trainer.test(model, loader(3), verbose=False)
    trainer.validate(model, loader(4), verbose=False)
    trainer.predict(model, loader(5))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, loader(8))

    runs = {}
    for update in updates:
        runs.setdefault(update.run_id, []).append(update)
    seen = [(run[0].stage, run[0].percent, run[-1].percent, run[-1].steps) for run in runs.values()]
    assert seen == [
        ("fit", 0, 100, 8),
        ("test", 0, 100, 3),
        ("validate", 0, 100, 4),
        ("predict", 0, 100, 5),
        ("fit", 50, 100, 16),
    ]


def test_an_exception_keeps_its_percentage_and_leaves_nothing_behind():
    def fail(trainer, *_):
        if trainer.global_step == 4:
            raise ValueError("the user's own")

    updates = []
    callbacks = [TimeMonitor(sinks=[updates.append]), LambdaCallback(on_before_backward=fail)]
    trainer = quiet_trainer(callbacks=callbacks, max_epochs=1)
    with pytest.raises(ValueError, match="the user's own"):
        trainer.fit(TinyModel(), loader(10))
    assert (updates[-1].state, updates[-1].percent) == ("failed", 40)
    assert "save_checkpoint" not in vars(trainer)
    wait_for_our_threads_to_end()


def test_two_monitors_both_report_and_the_log_hears_one(log):
    percents = []
    fit(loader(6), also=[TimeMonitor(update_progress_callback=percents.append)], max_epochs=1)
    assert percents[-1] == 100
    assert len(log.having("fit finished")) == 1
