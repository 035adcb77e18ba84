"""On JAX, newer Keras fetches all the batches of an execution at once, stacked or as a list."""

import sys
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import keras

from ...common.guard import shielded

_KERAS_MODULE = "keras.src.trainers.data_adapters.data_adapter_utils"


def batches_in(fetched: Any, per_execution: int, needs_values: bool) -> list[Any]:
    """Without `needs_values` they may have only a shape, since slicing is work for the device."""
    listed = getattr(sys.modules.get(_KERAS_MODULE), "PartialBatchList", None)
    if per_execution == 1 or listed is None:
        return [fetched]
    if isinstance(fetched, listed):
        return list(fetched)
    with shielded("counting an execution's batches"):
        count, *shape = keras.tree.flatten(fetched)[0].shape
        if not needs_values:
            return [SimpleNamespace(shape=shape) for _ in range(count)]
        return [keras.tree.map_structure(itemgetter(index), fetched) for index in range(count)]
    return [None] * per_execution
