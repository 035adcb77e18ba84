"""A Callback base class that fits `lightning.pytorch` and `pytorch_lightning` alike."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any, TypeVar

_C = TypeVar("_C")
_NAMESPACES = ("lightning.pytorch", "pytorch_lightning")


def _imported_callback_classes() -> list[type]:
    # Importing a namespace that the user didn't costs time, and takes over Lightning's logging.
    return [sys.modules[name].Callback for name in _NAMESPACES if name in sys.modules]


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    if not _imported_callback_classes():
        importlib.import_module(_NAMESPACES[importlib.util.find_spec("lightning") is None])
    _Callback = _imported_callback_classes()[0]


class LightningCallback(_Callback):
    """Is a `Callback` of every Lightning namespace that is imported when an instance is made."""

    def __new__(cls: type[_C], *args: Any, **kwargs: Any) -> _C:
        for callback_class in _imported_callback_classes():
            if callback_class not in LightningCallback.__bases__:
                LightningCallback.__bases__ += (callback_class,)
        return object.__new__(cls)
