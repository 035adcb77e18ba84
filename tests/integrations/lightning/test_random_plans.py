"""Seeded random Trainer settings: what the monitor foretells against the batches that ran."""

import os
import random

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from stepwatch import TimeMonitor
from tests.integrations.lightning.watching import Watcher, unsized
from tests.support.needs import is_older
from tests.support.training import TinyModel, loader, quiet_trainer

pytestmark = pytest.mark.usefixtures("no_faults", "without_reports")

SEEDS = range(int(os.environ.get("STEPWATCH_PLAN_SEEDS", "40")))


def random_settings(draw, sized):
    length = draw.randint(1, 9)
    options = {
        "accumulate_grad_batches": draw.choice([1, 1, 2, 3, 8]),
        "num_sanity_val_steps": draw.choice([0, 2]),
        "check_val_every_n_epoch": draw.choice([1, 1, 2, 3]),
        "limit_val_batches": draw.choice([1.0, 1.0, 0.5 if sized else 1, 2, 0]),
        "reload_dataloaders_every_n_epochs": draw.choice([0, 0, 1]),
    }
    limits = draw.choice([("max_epochs",), ("max_steps",), ("max_epochs", "max_steps")])
    options |= {name: draw.randint(2, 5 if name == "max_epochs" else 12) for name in limits}
    epoch = length
    if draw.random() < 0.3:
        # Lightning takes the limit for a stream's length, and may then never step its optimizer.
        options["limit_train_batches"] = draw.randint(1, 9 if sized else length)
        epoch = min(length, options["limit_train_batches"])
    elif sized and length > 1 and draw.random() < 0.2:
        options["limit_train_batches"], epoch = 0.6, int(length * 0.6)
    schedule = draw.choice(["epoch", "epoch", "batches", "share", "across epochs"])
    if schedule == "batches":
        options["val_check_interval"] = draw.randint(1, epoch)
    elif schedule == "share" and sized:
        options["val_check_interval"] = draw.choice([0.25, 0.4, 0.5])
    elif schedule == "across epochs":
        options |= {"val_check_interval": draw.randint(1, 12), "check_val_every_n_epoch": None}
    validation = [draw.randint(2, 4) for _ in range(draw.randint(1, 2))]
    return length, validation, options


def fit(train, validation, options, callbacks=(), checkpoint=None):
    monitor = TimeMonitor()
    watcher = Watcher(monitor)
    options = options | {"enable_checkpointing": bool(callbacks)}
    trainer = quiet_trainer(callbacks=[monitor, watcher, *callbacks], **options)
    trainer.fit(TinyModel(), train, validation, ckpt_path=checkpoint)
    known = [percent for percent in watcher.percents if percent is not None]
    assert known == sorted(known)
    assert all(percent < 100 for percent in known)
    assert (monitor.get_progress(), monitor.progress.state) == (100, "finished")
    return watcher


@pytest.mark.parametrize("seed", SEEDS)
def test_sized_loaders_are_foretold_exactly_from_the_start(seed):
    length, validation, options = random_settings(random.Random(seed), sized=True)
    watcher = fit(loader(length), [loader(each) for each in validation], options)

    ran = (len(watcher.at_train_batches), len(watcher.seen))
    assert {(each.train_steps, each.steps) for each in [watcher.at_start, *watcher.seen]} == {ran}
    assert [each.step for each in watcher.seen] == list(range(1, ran[1] + 1))
    assert watcher.at_start.epochs == watcher.seen[-1].epoch


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_unsized_loaders_are_foretold_exactly_once_each_has_been_seen(seed):
    length, validation, options = random_settings(random.Random(seed), sized=False)
    watcher = fit(unsized(length), [unsized(each) for each in validation], options)

    train_steps, steps = len(watcher.at_train_batches), len(watcher.seen)
    for progress in watcher.at_train_batches:
        if progress.epoch > 1:
            assert progress.train_steps == train_steps
            if progress.step > progress.train_step or steps == train_steps:
                assert progress.steps == steps
    assert watcher.monitor.total_steps == steps


@pytest.mark.parametrize("seed", SEEDS[::2])
@pytest.mark.skipif(is_older("lightning", "2.5"), reason="it repeats batches and validations")
def test_a_resume_from_any_checkpoint_foretells_the_rest(seed, tmp_path):
    draw = random.Random(seed)
    length, validation, options = random_settings(draw, sized=True)
    loaders = loader(length), [loader(each) for each in validation]
    when = draw.choice([{"every_n_train_steps": 1}, {"save_on_train_epoch_end": True}, {}])
    saver = ModelCheckpoint(tmp_path, save_top_k=-1, save_last=True, **when)
    fit(*loaders, options, [saver])
    saved = sorted(tmp_path.glob("*.ckpt"))
    longer = {name: options[name] + 2 for name in ("max_epochs", "max_steps") if name in options}

    watcher = fit(*loaders, options | longer, checkpoint=draw.choice(saved))

    start, end = watcher.at_start, watcher.monitor.progress
    assert start.percent > 0
    assert end.train_step - start.train_step == len(watcher.at_train_batches)
    # Resumed at an epoch's end, Lightning can run one stray batch in it and step the optimizer.
    assert -1 <= start.train_steps - end.train_steps < options["accumulate_grad_batches"]
    assert {(each.train_steps, each.steps) for each in watcher.at_train_batches[1:]} <= {
        (end.train_step, end.step)
    }
