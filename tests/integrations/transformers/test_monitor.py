import copy
import json
import pickle
import random
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.integrations.adapters import events, on_fake_clock, wait_for_our_threads_to_end
from tests.integrations.transformers.common import Hooks, Rows, Stream, adapter, tiny_trainer
from tests.support.needs import need_module, need_pinned_torch

pytestmark = pytest.mark.usefixtures("no_faults")


def watched_train(train_dataset, eval_dataset=None, resume=None, **options):
    """The monitor, its progress before each step, and how often each thing really happened."""
    monitor, seen, ran = adapter.TimeMonitor(), [], Counter()

    def step_begins(*_):
        seen.append(monitor.progress)
        ran["planned saves"] = monitor._run.tracker.plans.plan.checkpoints

    hooks = Hooks(
        on_step_begin=step_begins,
        on_step_end=lambda *_: ran.update(["steps"]),
        on_prediction_step=lambda *_: ran.update(["eval batches"]),
        on_save=lambda *_: ran.update(["saves"]),
    )
    if resume:
        need_pinned_torch("is refused by transformers for a resume")
    tiny_trainer([monitor, hooks], train_dataset, eval_dataset, **options).train(resume)
    return monitor, seen, ran


@pytest.mark.parametrize("seed", range(20))
def test_the_total_is_the_batches_that_run_also_after_a_resume(seed):
    chance = random.Random(seed)
    eval_strategy = chance.choice(["no", "steps", "steps", "epoch", "epoch"])
    options = {
        "num_train_epochs": chance.choice([1, 2, 2.5, 3]),
        "max_steps": chance.choice([-1, -1, chance.randint(2, 9)]),
        "gradient_accumulation_steps": chance.choice([1, 2, 3]),
        "eval_strategy": eval_strategy,
        "eval_steps": chance.choice([2, 3, 0.4]),
        "eval_delay": chance.choice([0, 0, 2, 3]),
        "eval_on_start": chance.random() < 0.25,
        "save_strategy": chance.choice(["no", "steps", "epoch"]),
        "save_steps": chance.choice([3, 4]),
        "dataloader_drop_last": chance.random() < 0.25,
        "ignore_data_skip": chance.random() < 0.25,
    }
    data = Rows(chance.randint(2, 6)), chance.choice([Rows(3), {"a": Rows(2), "b": Rows(5)}])
    monitor, seen, ran = watched_train(*data, **options)
    total = ran["steps"] + ran["eval batches"]
    assert {(each.train_steps, each.steps) for each in seen} == {(ran["steps"], total)}
    assert (monitor.current_step, monitor.get_progress()) == (total, 100)
    assert ran["planned saves"] == ran["saves"] == len(events("checkpoint"))

    saved = sorted(int(path.name.split("-")[1]) for path in Path("out").glob("checkpoint-*"))
    if saved and saved[0] < ran["steps"]:
        _, seen, ran = watched_train(*data, f"out/checkpoint-{saved[0]}", **options)
        assert (seen[0].train_step, seen[0].train_steps) == (saved[0], saved[0] + ran["steps"])
        at_start = seen[0].step - seen[0].train_step
        ahead = seen[0].steps - seen[0].step
        assert len({each.steps for each in seen}) == 1
        if options["eval_on_start"]:
            assert 0 <= ran["steps"] + ran["eval batches"] - ahead <= at_start
        else:
            assert ahead == ran["steps"] + ran["eval batches"]
        assert seen[0].percent == pytest.approx(100 * seen[0].step / seen[0].steps)


def test_unsized_data_goes_by_max_steps_and_the_evaluations_length_is_learned():
    options = {"max_steps": 8, "eval_strategy": "steps", "eval_steps": 2}
    monitor, seen, ran = watched_train(Stream(3), Stream(4), **options)
    assert (seen[1].percent, seen[-1].steps) == (12.5, 16)
    assert monitor.current_step == ran["steps"] + ran["eval batches"] == 16


def test_phases_add_up_over_accumulation_and_leave_out_the_pauses(log):
    monitor = adapter.TimeMonitor()
    clock = on_fake_clock(monitor)
    hooks = Hooks(on_evaluate=lambda *_: clock.advance(100))
    trainer = tiny_trainer(
        [monitor, hooks],
        Rows(9, lambda: clock.advance(1)),
        Rows(2),
        gradient_accumulation_steps=2,
        max_steps=4,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="best",
        metric_for_best_model="loss",
    )

    def forward(module, inputs, output):
        if module.training:
            clock.advance(2)
            output.register_hook(lambda _: clock.advance(3))

    trainer.model.lm_head.register_forward_hook(forward)
    trainer.create_optimizer().register_step_post_hook(lambda *_: clock.advance(5))
    save_model = trainer.save_model
    trainer.save_model = lambda *a, **k: (clock.advance(200), save_model(*a, **k))
    trainer.train()
    # The loader fetches one row ahead.
    expected = {"data": 9 / 4, "forward": 4, "backward": 6, "optimizer": 5, "other": 0}
    assert monitor.progress.phase_seconds == expected
    assert [event["seconds"] for event in events("validation")] == [100, 100]
    assert {event["seconds"] for event in events("checkpoint")} == {200}
    assert not {"evaluate", "log", "_save_checkpoint"} & set(vars(trainer))
    assert not log.having("STALL")


def test_time_in_callbacks_is_not_the_loaders():
    monitor = adapter.TimeMonitor()
    clock = on_fake_clock(monitor)
    hooks = Hooks(on_step_end=lambda *_: clock.advance(4), on_save=lambda *_: clock.advance(100))
    tiny_trainer([monitor, hooks], Rows(4), save_strategy="steps", save_steps=3).train()
    parts = monitor.progress.phase_seconds
    assert (parts["data"], parts["other"]) == (0, 3)  # The last call follows the last step.
    assert [event["seconds"] for event in events("checkpoint")] == [100, 100]


def test_figures_reach_tensorboard_at_the_trainers_rate_but_not_the_console(capsys):
    need_module("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = {"logging_steps": 3, "report_to": "tensorboard", "save_strategy": "epoch"}
    tiny_trainer([adapter.TimeMonitor()], Rows(7), **options).train()
    board = EventAccumulator(str(next(Path().rglob("events.out.*")))).Reload()
    assert [each.step for each in board.Scalars("train/stepwatch/step_seconds")] == [3, 6]
    history = json.loads(Path("out/checkpoint-7/trainer_state.json").read_text())["log_history"]
    assert history[0]["stepwatch/percent"] == pytest.approx(300 / 7)
    printed = capsys.readouterr().out
    assert ("'loss'" in printed, "stepwatch/" in printed) == (True, False)


def test_early_stop_then_evaluate_then_predict():
    monitor, ends, percents = adapter.TimeMonitor(), [], []
    hooks = Hooks(
        on_step_end=lambda state, control: setattr(
            control, "should_training_stop", state.global_step == 3
        ),
        on_prediction_step=lambda *_: percents.append(monitor.get_progress()),
    )
    trainer = tiny_trainer([monitor, hooks], Rows(9), Rows(8))
    for run in (trainer.train, trainer.evaluate, lambda: trainer.predict(Rows(4))):
        run()
        ends.append((monitor.progress.stage, monitor.current_step, monitor.get_progress()))
    assert ends == [("fit", 3, 100), ("validate", 4, 100), ("predict", 2, 100)]
    assert percents == [25, 50, 75, 99.9, 50, 99.9]


def test_a_prediction_by_a_callback_stays_inside_the_training_run():
    monitor = adapter.TimeMonitor()
    hooks = Hooks(on_epoch_end=lambda *_: trainer.predict(Rows(4)))
    trainer = tiny_trainer([monitor, hooks], Rows(3), num_train_epochs=2)
    trainer.train()
    assert (monitor.progress.stage, monitor.progress.train_step) == ("fit", 6)
    assert len(events("start")) == 1


@pytest.mark.parametrize("hook", ["on_step_end", "on_prediction_step"])
def test_an_exception_ends_the_run_though_no_hook_tells_of_it(hook):
    def fail(state, _):
        if state.global_step == 3:
            raise KeyError("planted")

    monitor = adapter.TimeMonitor()
    options = {"eval_strategy": "steps", "eval_steps": 3}
    trainer = tiny_trainer([monitor, hooks := Hooks(**{hook: fail})], Rows(9), Rows(2), **options)
    with pytest.raises(KeyError):
        trainer.train()
    wait_for_our_threads_to_end()
    assert (monitor.progress.state, monitor.progress.train_step) == ("failed", 3)
    assert not trainer.model._forward_hooks
    trainer.remove_callback(hooks)
    trainer.train()
    assert (monitor.progress.state, monitor.current_step) == ("finished", 12)


def test_it_pickles_in_mid_run_without_the_model():
    monitor, copies = adapter.TimeMonitor(), []

    def take(*_):
        pickled = pickle.dumps(monitor)
        assert b"GPT2" not in pickled
        copies.extend([pickle.loads(pickled), copy.deepcopy(monitor)])

    tiny_trainer([monitor, Hooks(on_step_end=take)], Rows(2)).train()
    assert [each.current_step for each in copies] == [1, 1, 2, 2]


def test_the_run_folder_is_kept_out_of_what_is_pushed_to_the_hub():
    trainer = tiny_trainer([adapter.TimeMonitor()], Rows(2), Rows(2))
    trainer.args.push_to_hub = True  # Set late, and nothing is saved: no call to the hub is made.
    trainer.evaluate()
    assert (Path("stepwatch").exists(), Path("out/stepwatch").exists()) == (True, False)


def test_the_replay_of_a_stream_is_a_phase_with_its_progress_and_no_stall(log):
    need_pinned_torch("is refused by transformers for a resume")

    class Slow(Stream):
        def __iter__(self):
            return (time.sleep(0.1) or row for row in super().__iter__())

    tiny_trainer([], Stream(50), max_steps=30, save_strategy="steps", save_steps=30).train()
    monitor = adapter.TimeMonitor(grace_seconds=2, log_seconds=0.3)
    tiny_trainer([monitor], Slow(50), max_steps=32).train("out/checkpoint-30")

    replay = log.having("resume replay: skipping 30 batches, ")
    assert len(set(replay)) > 3 and all("93.7%" in line for line in replay)
    assert not log.having("STALL") and monitor.average_step < 1
