"""Runs on the backend in KERAS_BACKEND. test_backends.py runs it on the others."""

import copy
import csv
import pickle
import random

import pytest

from tests.integrations.adapters import events, on_fake_clock, wait_for_our_threads_to_end
from tests.integrations.keras.common import (
    ON_TENSORFLOW,
    ON_TORCH,
    Dataset,
    at_each_batch,
    fit,
    keras,
    rows,
    tiny_model,
    unsized,
)
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.usefixtures("no_faults", "without_reports"),
    pytest.mark.filterwarnings("ignore:Your input ran out of data"),
]


@pytest.fixture
def monitor():
    from stepwatch.integrations.keras import TimeMonitor

    return TimeMonitor()


def watched_fit(monitor, model, data, **options):
    """The progress before each execution, and the training and validation batches that ran."""
    seen = []
    probe = at_each_batch(lambda _: seen.append(monitor.progress))
    history = fit(model, data, [monitor, probe], **options)
    return seen, sum(history["batches"]), sum(history.get("val_batches", ()))


@pytest.mark.parametrize("seed", range(24 if ON_TORCH else 6))
def test_the_total_is_the_batches_that_run_from_the_first_on(monitor, seed):
    chance = random.Random(seed)
    length, val_length = chance.randint(2, 9), chance.randint(1, 5)
    arrays = chance.random() < 0.5
    make = rows if arrays else Dataset
    options = {
        "epochs": chance.randint(1, 4),
        "batch_size": 2 if arrays else None,
        "steps_per_epoch": chance.choice([None, None, chance.randint(1, 10)]),
        "validation_data": chance.choice([None, make(val_length), make(val_length)]),
        "validation_steps": chance.choice([None, None, 2]),
        "validation_freq": chance.choice([1, 1, 2, [1, 3]]),
    }
    model = tiny_model(steps_per_execution=chance.choice([1, 1, 2, 4]))
    seen, trained, validated = watched_fit(monitor, model, make(length), **options)
    assert {(each.train_steps, each.steps) for each in seen} == {(trained, trained + validated)}
    assert {each.epochs for each in seen} == {options["epochs"]}
    assert [each.percent for each in seen] == pytest.approx([100 * e.step / e.steps for e in seen])
    last = monitor.progress
    assert (last.train_step, last.step, last.percent) == (trained, trained + validated, 100)


def test_three_steps_an_epoch_on_five_batches(monitor):
    seen, *_ = watched_fit(monitor, tiny_model(), Dataset(5), epochs=4, steps_per_epoch=3)
    assert [each.epoch for each in seen] == [1, 1, 1, 2, 2, 3, 3, 3, 4, 4]
    assert {each.steps for each in seen} == {10}


def test_ten_batches_in_executions_of_four_share_their_time(monitor):
    clock = on_fake_clock(monitor)
    seen = []

    def before_execution(_):
        seen.append(monitor.current_step)
        clock.advance(4 if len(seen) < 3 else 2)

    fit(tiny_model(steps_per_execution=4), Dataset(10), [monitor, at_each_batch(before_execution)])
    assert (seen, monitor.current_step, monitor.average_step) == ([0, 4, 8], 10, 1)


def test_unsized_data_is_measured_in_the_first_epoch(monitor):
    seen, trained, validated = watched_fit(
        monitor, tiny_model(), unsized(4), epochs=3, validation_data=unsized(2)
    )
    assert {each.percent for each in seen if each.epoch == 1} == {None}
    assert {each.steps for each in seen if each.epoch > 1} == {18}
    assert monitor.current_step == trained + validated == 18


@pytest.mark.skipif(ON_TENSORFLOW, reason="a last execution's size stays inside the graph")
def test_a_short_last_execution_of_unsized_data(monitor):
    fit(tiny_model(steps_per_execution=4), unsized(6), [monitor], validation_data=unsized(3))
    assert (monitor.progress.train_step, monitor.current_step) == (6, 9)


def test_a_resumed_run_starts_at_its_share(monitor):
    options = {"epochs": 4, "initial_epoch": 2, "validation_data": Dataset(2)}
    seen, *_ = watched_fit(monitor, tiny_model(), Dataset(3), **options)
    assert (seen[0].percent, seen[0].epoch, seen[0].train_step, seen[0].steps) == (50, 3, 6, 20)


def test_the_eta_includes_validation_and_moves_during_it(monitor):
    clock, errors = on_fake_clock(monitor), []

    def batch_runs(batch, logs):
        progress = monitor.progress
        if progress.epoch > 1:
            errors.append(progress.eta_seconds / (30 - progress.step) - 1)
        clock.advance(1)

    hooks = {"on_train_batch_begin": batch_runs, "on_test_batch_begin": batch_runs}
    callbacks = [monitor, keras.callbacks.LambdaCallback(**hooks)]
    fit(tiny_model(), Dataset(5), callbacks, epochs=3, validation_data=Dataset(5))
    assert errors == pytest.approx([0] * 20, abs=0.1)


@pytest.mark.skipif(ON_TENSORFLOW, reason="tf.data fetches ahead, on threads of its own")
def test_data_is_told_from_the_step_also_when_end_hooks_come_from_a_pool(monitor):
    clock = on_fake_clock(monitor)
    fit(tiny_model(), Dataset(6, lambda _: clock.advance(1)), monitor, epochs=2)
    assert monitor.current_step == 12
    assert monitor.progress.last_step_seconds == 1
    assert {name for name, seconds in monitor.progress.phase_seconds.items() if seconds} == {"data"}


@pytest.mark.skipif(ON_TENSORFLOW, reason="there Keras calls every hook in turn")
def test_keras_need_not_wait_for_the_device_after_each_batch(monitor):
    callbacks = keras.callbacks.CallbackList([monitor])
    assert (callbacks._async_train, callbacks._async_test, callbacks._async_predict) == (True,) * 3


@pytest.mark.skipif(not ON_TORCH, reason="a JAX step is one compiled call")
def test_phases(monitor):
    clock = on_fake_clock(monitor)

    class Slow(keras.layers.Identity):
        def call(self, hidden):
            clock.advance(2)
            if hidden.requires_grad:
                hidden.register_hook(lambda _: clock.advance(3))
            return hidden * 2

    model = tiny_model(Slow())
    apply = model.optimizer.apply
    model.optimizer.apply = lambda *arguments: (clock.advance(4), apply(*arguments))
    fit(model, Dataset(4), [monitor])
    expected = {"data": 0, "forward": 2, "backward": 3, "optimizer": 4, "other": 0}
    assert monitor.progress.phase_seconds == expected


def test_time_in_callbacks_is_not_the_loaders_and_the_console_gets_no_figures(monitor, capsys):
    clock = on_fake_clock(monitor)

    class Slow(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            clock.advance(4)

    history = tiny_model().fit(Dataset(4), callbacks=[Slow(), monitor], verbose=2).history
    parts = monitor.progress.phase_seconds
    assert (parts["data"], parts["other"]) == (0, 3)  # The last call follows the last step.
    assert "stepwatch/other_seconds" in history
    printed = capsys.readouterr().out
    assert ("loss" in printed, "stepwatch/" in printed) == (True, False)


def test_a_checkpoint_is_timed_apart_and_the_model_is_left_as_it_was(monitor):
    clock, model = on_fake_clock(monitor), tiny_model()
    get_config = model.get_config
    model.get_config = lambda: (clock.advance(100), get_config())[1]
    saver = keras.callbacks.ModelCheckpoint("model.keras", save_freq=2)
    model.make_train_function()
    step = model.train_function
    fit(model, Dataset(4), [monitor, saver], validation_data=Dataset(1))
    assert [event["train_step"] for event in events("checkpoint")] == [2, 4]
    assert (monitor.average_step, events("checkpoint")[0]["seconds"] >= 100) == (0, True)
    assert model.train_function is step
    assert not {"save", "save_weights"} & set(vars(model))
    assert keras.saving.load_model("model.keras", compile=False).count_params() == 3


@pytest.mark.skipif(ON_TENSORFLOW, reason="an execution's batches stay inside the graph")
@pytest.mark.parametrize("work", [None, lambda batch: 7 * len(batch[0])])
def test_each_batch_of_an_execution_is_counted(monitor, work):
    monitor.work = work
    fit(tiny_model(steps_per_execution=4), Dataset(10), [monitor])
    progress = monitor.progress
    assert progress.samples_per_second * sum(progress.phase_seconds.values()) == pytest.approx(2)
    assert progress.tokens_per_second == (work and pytest.approx(7 * progress.samples_per_second))


def test_samples_and_tokens_are_counted(monitor):
    monitor.work = lambda batch: 7 * len(batch[0])
    history = fit(tiny_model(), Dataset(3), [monitor], validation_data=Dataset(2))
    progress = monitor.progress
    assert progress.tokens_per_second == pytest.approx(7 * progress.samples_per_second)
    assert progress.samples_per_second * sum(progress.phase_seconds.values()) == pytest.approx(2)
    assert history["stepwatch/samples_per_second"] == [pytest.approx(progress.samples_per_second)]


def test_figures_reach_the_csv_logger_each_epoch(monitor):
    fit(tiny_model(), Dataset(3), [monitor, keras.callbacks.CSVLogger("log.csv")], epochs=2)
    with open("log.csv") as file:
        assert [float(row["stepwatch/step_seconds"]) > 0 for row in csv.DictReader(file)] == [
            True
        ] * 2


def test_early_stop_then_evaluate_then_predict(monitor):
    model, ends = tiny_model(), []
    stop = at_each_batch(lambda batch: setattr(model, "stop_training", batch == 2))
    fit(model, Dataset(9), [monitor, stop], epochs=5)
    ends.append(monitor.progress)
    model.evaluate(Dataset(4), callbacks=[monitor], verbose=0)
    ends.append(monitor.progress)
    model.predict(rows(5)[0], batch_size=2, callbacks=monitor, verbose=0)
    ends.append(monitor.progress)
    assert [(each.stage, each.step, each.percent) for each in ends] == [
        ("fit", 3, 100),
        ("test", 4, 100),
        ("predict", 5, 100),
    ]


def fail_at_batch_3(batch):
    if batch == 3:
        raise KeyError("planted")


def test_an_exception_ends_the_run_though_no_hook_tells_of_it(monitor):
    model = tiny_model()
    with pytest.raises(KeyError):
        fit(model, Dataset(10), [monitor, at_each_batch(fail_at_batch_3)])
    wait_for_our_threads_to_end()
    assert (monitor.progress.state, monitor.get_progress()) == ("failed", 30)
    assert (monitor.is_training, monitor.is_stalling()) == (False, False)
    assert "save" not in vars(model)


def test_an_evaluation_right_after_an_exception_is_a_run_of_its_own(monitor):
    model = tiny_model()
    with pytest.raises(KeyError):
        fit(model, Dataset(10), [monitor, at_each_batch(fail_at_batch_3)])
    model.evaluate(Dataset(2), callbacks=[monitor], verbose=0)
    assert (monitor.progress.stage, monitor.progress.state) == ("test", "finished")


def test_a_hanging_loader_is_a_stall_in_data(monitor, log):
    def fetch(index):
        if index == 8:
            wait_until(lambda: log.having("in data at step 9"))

    monitor.stall_seconds = 0.2
    fit(tiny_model(), Dataset(10, fetch), [monitor])
    assert monitor.current_step == 10


def test_it_pickles_at_any_moment_without_the_model(monitor):
    copies = []

    def take(_):
        pickled = pickle.dumps(monitor)
        assert b"Sequential" not in pickled
        copies.extend([pickle.loads(pickled), copy.deepcopy(monitor)])

    take(None)
    fit(tiny_model(), Dataset(2), [monitor, at_each_batch(take)])
    take(None)
    assert [each.current_step for each in copies] == [0, 0, 0, 0, 1, 1, 2, 2]
    fit(tiny_model(), Dataset(3), [copies[4]])
    assert copies[4].current_step == 3


def test_a_custom_loop_with_no_params_and_no_model(monitor):
    monitor.num_epoch, monitor.num_train_steps = 2, 2
    callbacks, percents = keras.callbacks.CallbackList([monitor]), []
    callbacks.on_train_begin()
    for epoch in range(2):
        callbacks.on_epoch_begin(epoch)
        for batch in range(2):
            callbacks.on_train_batch_begin(batch)
            percents.append(monitor.get_progress())
            callbacks.on_train_batch_end(batch)
        callbacks.on_epoch_end(epoch)
    callbacks.on_train_end()
    assert [*percents, monitor.get_progress()] == [0, 25, 50, 75, 100]
