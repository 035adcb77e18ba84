"""Keras 3: KERAS_BACKEND=torch python examples/keras_fit.py. On JAX, the monitor works alone."""

import keras
import numpy as np

from stepwatch.integrations.keras import DistProfiler, TimeMonitor

rows = np.random.default_rng(0).normal(size=(200, 16)).astype("float32")
model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(16)])
model.compile(optimizer="sgd", loss="mse")
model.fit(
    rows,
    rows,
    batch_size=8,
    epochs=2,
    validation_split=0.2,
    verbose=0,
    callbacks=[TimeMonitor(), DistProfiler(), keras.callbacks.CSVLogger("epochs.csv")],
)
