"""The ETA, the phases and what the loggers get, from a real Trainer on a fake clock."""

import csv

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from stepwatch import TimeMonitor
from tests.integrations.adapters import events, on_fake_clock
from tests.integrations.lightning.watching import Watcher
from tests.support.training import TinyModel, quiet_trainer

pytestmark = pytest.mark.usefixtures("no_faults", "without_reports")

COSTS = {"data": 1, "forward": 2, "backward": 3, "optimizer": 4, "other": 5}


class Timed(TinyModel):
    """Spends COSTS in each step, 200 s more in the first, and `validation` in a validation step."""

    def __init__(self, clock, validation=7):
        super().__init__()
        self.spend, self.validation = clock.advance, validation

    def training_step(self, batch, batch_idx):
        self.spend(COSTS["forward"] + 200 * (self.global_step == 0 == batch_idx))
        loss = super().training_step(batch, batch_idx)
        loss.register_hook(lambda _: self.spend(COSTS["backward"]))
        return loss

    def configure_gradient_clipping(self, *_, **__):
        self.spend(COSTS["optimizer"])

    def on_train_batch_end(self, *_):
        self.spend(COSTS["other"])

    def validation_step(self, batch, batch_idx):
        self.spend(self.validation)


class SlowDisk(pl.plugins.TorchCheckpointIO):
    def __init__(self, clock):
        super().__init__()
        self.spend = clock.advance

    def save_checkpoint(self, *arguments, **options):
        self.spend(300)
        super().save_checkpoint(*arguments, **options)


class Run:
    def __init__(self, batches, val_batches=0, validation=7, saver=None, **options):
        self.monitor = TimeMonitor(step_history=options.pop("step_history", 50))
        self.clock = on_fake_clock(self.monitor)
        self.watcher = Watcher(self.monitor)
        trainer = quiet_trainer(
            callbacks=[self.monitor, self.watcher, *([saver] if saver else [])],
            enable_checkpointing=saver is not None,
            plugins=[SlowDisk(self.clock)],
            **options,
        )
        train = DataLoader(range(batches), collate_fn=self._fetch)
        val = DataLoader(torch.ones(val_batches, 4)) if val_batches else None
        trainer.fit(Timed(self.clock, validation), train, val)

    def _fetch(self, _):
        self.clock.advance(COSTS["data"])
        return torch.ones(2, 4)

    def eta_errors(self, first_step):
        """Each ETA's error, as a share of the time that was really left."""
        whole = self.monitor.progress.elapsed_seconds
        return [
            abs(each.eta_seconds / (whole - each.elapsed_seconds) - 1)
            for each in self.watcher.seen
            if each.train_step >= first_step and whole - each.elapsed_seconds > whole / 20
        ]


@pytest.mark.parametrize("validation", [1, 7, 40])
def test_the_eta_is_right_from_the_fifth_step(validation):
    run = Run(40, 20, validation, max_epochs=5, num_sanity_val_steps=2)
    assert max(run.eta_errors(first_step=5)) < 0.03


def test_without_a_sanity_check_the_eta_is_right_once_validation_has_begun():
    run = Run(40, 20, validation=40, max_epochs=5)
    assert max(run.eta_errors(first_step=41)) < 0.03


def test_checkpoints_are_timed_apart_and_enter_the_eta():
    saver = ModelCheckpoint(every_n_train_steps=10, save_top_k=-1)
    run = Run(100, saver=saver, max_epochs=1)
    # No hook follows a checkpoint, so the module's on_train_batch_end is counted with it.
    assert [event["seconds"] for event in events("checkpoint")] == [300 + COSTS["other"]] * 10
    assert run.monitor.average_step == sum(COSTS.values()) - COSTS["other"] / 10
    assert max(run.eta_errors(first_step=11)) < 0.03


@pytest.mark.parametrize("accumulation", [1, 4])
def test_phases_are_per_batch_also_under_accumulation(accumulation):
    run = Run(24, 2, max_epochs=1, accumulate_grad_batches=accumulation, step_history=8)
    per_batch = COSTS | {"optimizer": COSTS["optimizer"] / accumulation}
    assert run.monitor.progress.phase_seconds == per_batch


def test_the_summary_accounts_for_the_wall_time(log):
    run = Run(20, 10, max_epochs=2)
    (end,) = events("end")
    totals = {phase: 40 * cost for phase, cost in COSTS.items()} | {"validation": 140}
    totals["warm-up"] = 200
    assert end["wall_seconds"] == sum(totals.values()) == run.monitor.progress.elapsed_seconds
    # What follows the last step belongs to no step.
    assert end["phase_seconds"] == totals | {"other": 39 * COSTS["other"], "ending": COSTS["other"]}
    assert end["productive_share"] == pytest.approx(40 * 9 / 940)
    assert log.having("fit finished after 15m40s, 38% productive: warm-up 21%, other")


@pytest.mark.parametrize("accumulation", [1, 3])
def test_figures_reach_the_loggers_at_the_trainers_rate(accumulation):
    table, board = CSVLogger("csv"), TensorBoardLogger("board")
    options = {"log_every_n_steps": 5, "accumulate_grad_batches": accumulation, "step_history": 3}
    Run(15 * accumulation, max_epochs=1, logger=[table, board], **options)

    with open(f"{table.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["step"]) for row in rows] == [4, 9, 14]
    assert {float(row["stepwatch/backward_seconds"]) for row in rows} == {COSTS["backward"]}
    scalars = EventAccumulator(board.log_dir).Reload()
    assert [each.step for each in scalars.Scalars("stepwatch/eta_seconds")] == [4, 9, 14]
    assert {each.value for each in scalars.Scalars("stepwatch/data_seconds")} == {COSTS["data"]}
