import pytest

from tests.support.needs import is_older, need_module

need_module("keras")

import keras  # noqa: E402
import numpy as np  # noqa: E402

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
ON_TORCH = keras.backend.backend() == "torch"


class Batches(keras.metrics.Sum):
    """Counts the batches that really reach the model."""

    def update_state(self, *_, **__):
        super().update_state(1.0)

    def result(self):
        return super().result() + 0  # A copy: validation reuses the variable.


def tiny_model(*layers, **options):
    if ON_TORCH and options.get("steps_per_execution", 1) > 1 and is_older("keras", "3.16"):
        pytest.skip("older Keras runs one step in each execution on torch")
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1), *layers])
    model.compile(optimizer="sgd", loss="mse", metrics=[Batches(name="batches")], **options)
    return model


def rows(batches):
    return np.ones((2 * batches, 2), "float32"), np.ones((2 * batches, 1), "float32")


class Dataset(keras.utils.PyDataset):
    def __init__(self, batches, on_fetch=lambda index: None):
        super().__init__()
        self.batches, self.on_fetch = batches, on_fetch

    def __len__(self):
        return self.batches

    def __getitem__(self, index):
        self.on_fetch(index)
        return rows(1)


def unsized(batches):
    import torch

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (rows(1) for _ in range(batches))

    return torch.utils.data.DataLoader(Stream(), batch_size=None)


def at_each_batch(action):
    return keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: action(batch))


def fit(model, data, callbacks, **options):
    data = data if isinstance(data, tuple) else (data,)
    return model.fit(*data, callbacks=callbacks, verbose=0, shuffle=False, **options).history
