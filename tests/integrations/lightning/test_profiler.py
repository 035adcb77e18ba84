import os
import pickle
from contextlib import suppress
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from stepwatch import DistProfiler, ScheduledProfiler, TimeMonitor, analyze
from tests.callbacks.profiling import (
    analysis,
    assert_only_training_was_recorded,
    names,
    only_outside_training,
    recorded_steps,
    trace_paths,
    traces,
)
from tests.integrations.lightning.profiled_job import DELAY_SECONDS
from tests.support.ranks import ROOT, run_python, run_ranks
from tests.support.training import TinyModel, loader, quiet_trainer

pytestmark = pytest.mark.usefixtures("no_faults")
JOB = Path(__file__).with_name("profiled_job.py")
EARLY = {"skip_first": 1, "warmup": 1, "active": 2}


def fit(callbacks, data, model=None, ckpt_path=None, **options):
    trainer = quiet_trainer(callbacks=callbacks, **{"max_epochs": 1, **options})
    trainer.fit(model or TinyModel(), data, ckpt_path=ckpt_path)
    return trainer


def test_two_ranks_find_the_planted_delay(tmp_path):
    first, second = run_ranks([JOB, "ddp"], cwd=tmp_path)

    (folder,) = tmp_path.glob("stepwatch/*")
    (window,) = analysis(folder)["windows"]
    planted_us = 3 * DELAY_SECONDS * 1e6
    assert (window["steps"], window["world_size"], window["missing_ranks"]) == ([7, 8, 9], 2, [])
    assert window["straggler"]["rank"] == 1
    # The steps are nearly all delay, so their length is a close bound that grows with any noise.
    ends = [float(line.split()[-1]) for line in first.having("batch ended at")]
    most_us = (ends[9] - ends[6] + DELAY_SECONDS) * 1e6
    assert planted_us / 2 < window["straggler"]["caused_wait_us"] < most_us
    assert planted_us / 2 < window["ranks"][0]["wait_us"] < most_us
    assert all(rank["matched"] == rank["collectives"] >= 3 for rank in window["ranks"])
    assert analyze([folder]).to_dict()["windows"] == [window]

    ours = first.having("stepwatch: ")
    last_verdict = max(index for index, line in enumerate(ours) if "VERDICT" in line)
    assert "rank 1" in ours[last_verdict].lower()
    last_words = ("stepwatch:   ", "stepwatch: largest losses")
    assert all(line.startswith(last_words) for line in ours[last_verdict + 1 : -1]), ours
    assert ours[-1].startswith("stepwatch: results in ")
    assert any("try:" in line for line in ours[last_verdict:])
    assert second.having("VERDICT") == []
    assert first.having("training goes on") + second.having("training goes on") == []


def test_ddp_spawn_with_a_lambda(tmp_path):
    outcome = run_python([JOB, "ddp_spawn"], cwd=tmp_path, with_store=True)

    (window,) = analysis(tmp_path)["windows"]
    assert (window["steps"], window["missing_ranks"]) == ([1, 2], [])
    assert len(list(tmp_path.glob("**/*.seen"))) == 2
    assert outcome.having("VERDICT")


def test_a_window_at_step_10_and_then_every_1000_steps():
    class Idle(TinyModel):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            return None

    profiler = ScheduledProfiler(skip_first=8, skip_first_wait=True, wait=995, repeat=0)
    fit([profiler], range(2015), Idle())

    assert recorded_steps(".") == [[10, 11, 12], [1010, 1011, 1012], [2010, 2011, 2012]]


def test_windows_have_the_runs_own_numbers_after_a_resume():
    fit([ScheduledProfiler(**EARLY)], loader(6)).save_checkpoint("saved.ckpt")
    fit([ScheduledProfiler(**EARLY)], loader(6), ckpt_path="saved.ckpt", max_epochs=2)

    assert recorded_steps(".") == [[2, 3], [8, 9]]
    assert names(traces(".")[1], "ProfilerStep") == ["ProfilerStep#8", "ProfilerStep#9"]


class WorkerIds(Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return torch.full((4,), float(os.getpid()))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_window_across_an_epochs_end_with_loader_workers(persistent):
    seen = []

    class Model(TinyModel):
        def training_step(self, batch, batch_idx):
            seen.append(int(batch[0, 0]))
            return super().training_step(batch * 0, batch_idx)

    data = DataLoader(WorkerIds(), num_workers=1, persistent_workers=persistent, timeout=120)
    fit([ScheduledProfiler(level="full", **EARLY)], data, Model(), max_epochs=3)

    (trace,) = traces(".")
    assert names(trace, "ProfilerStep") == ["ProfilerStep#2", "ProfilerStep#3"]
    assert len(names(trace, "Optimizer.step")) == 2
    assert (len(seen), len(set(seen))) == (9, 1 if persistent else 3)


def test_lightnings_own_profiler_is_left_alone(log):
    fit([DistProfiler(**EARLY)], loader(8), profiler="pytorch")

    assert len(log.warnings) == len(log.having("profiler='pytorch'")) == 1
    assert trace_paths(".") == []


def test_fit_inside_the_users_profiler(log):
    with torch.profiler.profile() as theirs:
        fit([DistProfiler(**EARLY)], loader(6))
    theirs.export_chrome_trace("theirs.json")

    assert len(log.warnings) == len(log.having("another profiler is running")) == 1
    assert Path("theirs.json").read_text().count('"Optimizer.step#SGD.step"') == 6


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_in_mid_window_keeps_the_finished_step(error):
    class Breaks(pl.Callback):
        def on_before_backward(self, trainer, *_):
            if trainer.global_step == 3:
                raise error

    # Lightning turns Ctrl-C into an exit, and used to swallow it.
    with suppress(SystemExit) if error is KeyboardInterrupt else pytest.raises(error):
        fit([ScheduledProfiler(**EARLY), Breaks()], loader(6))

    assert recorded_steps(".") == [[2]]
    assert not torch.autograd._profiler_enabled()


def test_the_weights_are_the_same_bit_for_bit():
    def weights(callbacks):
        torch.manual_seed(0)
        model = TinyModel()
        model.layers.insert(1, torch.nn.Dropout())
        fit(callbacks, loader(5, shuffle=True), model, max_epochs=2)
        return [*model.state_dict().values(), torch.get_rng_state()]

    profiler = DistProfiler(level="full", repeat=2, **EARLY)
    watched = weights([TimeMonitor(), profiler])

    assert all(map(torch.equal, weights([]), watched))
    assert len(analysis(".")["windows"]) == 2
    assert b"TinyModel" not in pickle.dumps(profiler)


def test_the_example_records_its_windows(tmp_path):
    run_python([ROOT / "examples" / "profile_windows.py"], cwd=tmp_path)

    assert recorded_steps(tmp_path) == [[47, 48, 49], [67, 68, 69]]
    assert len(analysis(tmp_path)["windows"]) == 3


def test_validation_checkpoints_and_an_epochs_end_are_left_out():
    class Model(TinyModel):
        def validation_step(self, *_):
            only_outside_training(0.3)

        def on_save_checkpoint(self, checkpoint):
            only_outside_training()

        def on_train_epoch_end(self):
            only_outside_training()

    saving = pl.callbacks.ModelCheckpoint(every_n_train_steps=1)
    profiler = DistProfiler(skip_first=0, warmup=1, active=3)
    trainer = quiet_trainer(callbacks=[profiler, saving], max_epochs=2, enable_checkpointing=True)
    trainer.fit(Model(), loader(2), loader(2))

    assert_only_training_was_recorded([1, 2, 3])
    assert analysis(".")["windows"][0]["duration_us"] < 0.5e6
    assert "save_checkpoint" not in vars(trainer)
