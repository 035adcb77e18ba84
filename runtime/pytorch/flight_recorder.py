"""torch's private record of the last collectives that this process issued."""

import functools
import importlib.metadata
import os
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from ...analysis.hangs.dumps import Dump, Entry, parse
from ...common.log import warn_once

GLOO, NCCL = "gloo", "nccl"
_OWN_DUMPS = {NCCL: "_dump_nccl_trace", "xccl": "_dump_xccl_trace", GLOO: "_dump_fr_trace"}
_SIZE, _OLD_SIZE = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
_ENTRIES = 2_000
_FIRST_WITH_NEW_NAME, _FIRST_THAT_RECORDS = (2, 8), (2, 11)


def switch_on() -> None:
    """torch reads the size once, as it makes its first group. The user's own setting stays."""
    if _size() is None and not distributed() and () < _torch_version() < _FIRST_THAT_RECORDS:
        os.environ[_size_variable()] = str(_ENTRIES)


def say_if_off() -> None:
    """For a job on NCCL."""
    size = _size()
    if size == "0" or (size is None and _torch_version() < _FIRST_THAT_RECORDS):
        warn_once(
            "torch's flight recorder is off, so a verdict on a hang knows less: "
            f"start the job with {_size_variable()}={_ENTRIES}"
        )


def dumps() -> list[Dump]:
    """Of every recorder, with each call's stack. It holds the GIL for up to a few 100 ms."""
    return _parsed([functools.partial(dump, True, True, False) for dump in _recorders("").values()])


def recorded_entries(backend: str) -> list[Entry]:
    """Empty where torch lacks the recorder, or it is off. Holds the GIL for up to tens of ms."""
    dump = _recorders("").get(backend)
    found = _parsed([functools.partial(dump, True, False, False)] if dump else [])
    return [entry for each in found for entry in each.entries]


class Pending(NamedTuple):
    """A group whose last completed collective is not the last that was enqueued."""

    recorder: str  # GLOO, or NCCL for any backend that runs on a device.
    enqueued: int
    completed: int


_status_decoder = msgspec.json.Decoder(Dump, strict=False)


def pending_collectives() -> list[Pending] | None:
    """None if no recorder tells. Unlike a full dump, it takes microseconds and asks no device.

    Gloo's workers can finish out of order, so there a group can look pending when it is not.
    """
    groups = [
        Pending(
            GLOO if backend == GLOO else NCCL,
            group.last_enqueued_collective,
            group.last_completed_collective,
        )
        for backend, dump in _recorders("_json").items()
        for group in _status_decoder.decode(dump(includeCollectives=False)).pg_status.values()
    ]
    return [group for group in groups if group.enqueued > group.completed] if groups else None


def _recorders(suffix: str) -> dict[str, Callable[..., bytes]]:
    c10d = getattr(getattr(sys.modules.get("torch"), "_C", None), "_distributed_c10d", None)
    names = {backend: name + suffix for backend, name in _OWN_DUMPS.items()}
    found = {backend: getattr(c10d, name) for backend, name in names.items() if hasattr(c10d, name)}
    # In newer torch, backends such as nccl2 have a recorder each behind this one function.
    if GLOO in found and "backend:" in (found[GLOO].__doc__ or ""):
        for backend in backends_in_use() - found.keys():
            found[backend] = functools.partial(found[GLOO], backend=backend)
    return found


def backends_in_use() -> set[str]:
    return {
        group._get_backend(device).name()
        for group in process_groups()
        for device in group._device_types
    }


def distributed() -> Any:
    """torch.distributed while it has a default group, and else None. It may be half imported."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and hasattr(dist, "is_initialized") and dist.is_initialized() else None


def process_groups() -> list[Any]:
    """Those that this rank is in, in the order of their creation."""
    if (dist := distributed()) is None:
        return []
    known = list(dist.distributed_c10d._world.pg_map)
    return [group for group in known if isinstance(group, dist.ProcessGroup)]


def _parsed(calls: list[Callable[[], bytes]]) -> list[Dump]:
    try:
        return [dump for call in calls if (dump := parse(call()))]
    except (ValueError, msgspec.DecodeError, RuntimeError) as error:
        warn_once(f"cannot read torch's flight recorder ({error}); collectives are inferred")
        return []


def _size() -> str | None:
    return os.environ.get(_size_variable(), os.environ.get(_OLD_SIZE))


def _size_variable() -> str:
    return _SIZE if _torch_version() >= _FIRST_WITH_NEW_NAME else _OLD_SIZE


@functools.cache
def _torch_version() -> tuple[int, ...]:
    """Without importing it. Empty where it is not installed."""
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("torch"))[:2]))
    except importlib.metadata.PackageNotFoundError:
        return ()
