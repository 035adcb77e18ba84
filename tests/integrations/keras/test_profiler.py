"""Runs on the backend in KERAS_BACKEND. test_backends.py runs it again on JAX."""

import csv
from pathlib import Path

import pytest

from tests.integrations.adapters import (
    events,
    only_file,
    run_example,
    wait_for_our_threads_to_end,
    windows,
)
from tests.integrations.keras.common import ON_TORCH, Dataset, at_each_batch, fit, keras, tiny_model

pytestmark = pytest.mark.usefixtures("no_faults")
on_torch = pytest.mark.skipif(not ON_TORCH, reason="torch.profiler sees only torch")


@pytest.fixture
def adapter():
    import stepwatch.integrations.keras

    return stepwatch.integrations.keras


def test_example(log):
    run_example("keras_fit.py")
    assert events("end")[0]["state"] == "finished"
    with open("epochs.csv") as file:
        assert "stepwatch/data_seconds" in next(csv.reader(file))
    if ON_TORCH:
        assert windows()[0]["steps"] == [7, 8, 9]
    else:
        assert len(log.having("DistProfiler records nothing in Keras on jax")) == 1
        assert not list(Path().rglob("traces"))


@on_torch
def test_a_bare_profiler_numbers_a_window_across_epochs_after_a_resume(adapter):
    profiler = adapter.DistProfiler(skip_first=1, warmup=1, active=4)
    fit(tiny_model(), Dataset(3), profiler, epochs=4, initial_epoch=2, validation_data=Dataset(1))
    assert windows()[0]["steps"] == [8, 9, 10, 11]


@on_torch
def test_an_exception_in_mid_window_leaves_no_profiler_running(adapter):
    import torch

    def fail(batch):
        if batch == 3:
            raise KeyError("planted")

    profiler = adapter.ScheduledProfiler(skip_first=0, warmup=1, active=9)
    with pytest.raises(KeyError):
        fit(tiny_model(), Dataset(10), [profiler, at_each_batch(fail)])
    wait_for_our_threads_to_end()
    assert not torch.autograd._profiler_enabled()
    assert only_file("*.pt.trace.json.gz")


def test_the_weights_are_the_same_bit_for_bit(adapter):
    def weights(*callbacks):
        keras.utils.set_random_seed(0)
        model = tiny_model(keras.layers.Dropout(0.5))
        fit(model, Dataset(6), list(callbacks), epochs=2)
        return [each.tobytes() for each in model.get_weights()]

    assert weights(adapter.TimeMonitor(), adapter.ScheduledProfiler()) == weights()


@on_torch
def test_validation_and_checkpoints_are_left_out(adapter):
    from tests.callbacks.profiling import assert_only_training_was_recorded, only_outside_training

    class Saved(keras.layers.Identity):
        def save_own_variables(self, store):
            only_outside_training()

    callbacks = [
        keras.callbacks.ModelCheckpoint("m.weights.h5", save_weights_only=True, save_freq=1),
        adapter.ScheduledProfiler(skip_first=0, warmup=1, active=3),
        keras.callbacks.LambdaCallback(
            on_test_batch_begin=lambda *_, **__: only_outside_training()
        ),
    ]
    fit(tiny_model(Saved()), Dataset(2), callbacks, epochs=2, validation_data=Dataset(1))
    assert_only_training_was_recorded([1, 2, 3])
