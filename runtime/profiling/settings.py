"""A profiler's options, checked and with their contradictions settled."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ...common.arguments import flag, one_of, whole_number
from ...common.log import warn
from ...common.secrets import without_credentials
from .schedule import Schedule

EXPORT_TYPES = ("text", "db")
_SAMPLED_BLOCKS = _BLOCK_RANKS = 8
_LEVELS = {
    "comm": ("record_shapes",),
    "ops": ("record_shapes",),
    "full": ("record_shapes", "profile_memory", "with_stack"),
}
# torch ignores or silently changes an option that lacks the other.
_NEEDS = {"with_flops": "record_shapes", "with_modules": "with_stack"}


@dataclass(frozen=True)
class Settings:
    schedule: Schedule
    level: str
    torch_options: dict[str, bool]
    operator_shapes: bool  # False: only communication keeps its sizes in the file.
    export_types: tuple[str, ...]
    worker_name: str | None
    metadata: dict[str, Any]
    on_slowdown: bool
    cooldown_seconds: float
    max_events: int
    keep_last: int | None
    keep_traces: bool
    gather_seconds: float
    finish_seconds: float
    output_dir: str | None
    ranks: frozenset[int] | Literal["all"] | None

    def recorders(self, world_size: int) -> frozenset[int]:
        """By default whole blocks of neighbours, as they share a host and its tightest groups."""
        if isinstance(self.ranks, frozenset):
            return frozenset(rank for rank in self.ranks if rank < world_size)
        if self.ranks == "all" or world_size <= _SAMPLED_BLOCKS * _BLOCK_RANKS:
            return frozenset(range(world_size))
        last = world_size // _BLOCK_RANKS - 1
        blocks = (round(at * last / (_SAMPLED_BLOCKS - 1)) for at in range(_SAMPLED_BLOCKS))
        return frozenset(
            _BLOCK_RANKS * block + at for block in blocks for at in range(_BLOCK_RANKS)
        )

    def describe(self) -> dict[str, Any]:
        """What each trace stores as the settings used."""
        schedule = ("skip_first", "wait", "warmup", "active", "repeat", "skip_first_wait")
        return {
            **{name: getattr(self.schedule, name) for name in schedule},
            "level": self.level,
            **self.torch_options,
            "export_type": self.export_types,
            "on_slowdown": self.on_slowdown,
            "max_events": self.max_events,
            "keep_last": self.keep_last,
            "keep_traces": self.keep_traces,
        }


def torch_options(level: str, overrides: Mapping[str, bool | None]) -> dict[str, bool]:
    """The level's options for torch.profiler, with the overrides that are not None."""
    options = {
        name: name in _LEVELS[one_of("level", level, _LEVELS)] if on is None else flag(name, on)
        for name, on in overrides.items()
    }
    for name, needed in _NEEDS.items():
        if options[name] and not options[needed]:
            options[needed] = True
            if overrides[needed] is False:
                warn(f"{name}=True needs {needed}, so {needed}=True is used")
    return options


def export_types(value: object) -> tuple[str, ...]:
    values = value if isinstance(value, list | tuple | set | frozenset) and value else [value]
    chosen = {one_of("export_type", each, EXPORT_TYPES) for each in values}
    return tuple(name for name in EXPORT_TYPES if name in chosen)


def ranks(value: object) -> frozenset[int] | Literal["all"] | None:
    if value is None or (isinstance(value, str) and value == "all"):
        return None if value is None else "all"
    given = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else None
    if not given:
        raise ValueError(f"ranks must be None, 'all' or a list of ranks, not {value!r}")
    return frozenset(whole_number("each of ranks", rank) for rank in given)


def worker_name(value: object) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"worker_name must be a string or None, not {value!r}")
    return value or None


def plain_metadata(value: object) -> dict[str, Any]:
    """A copy made of JSON's types, so that nothing can fail when a trace is written."""
    complaint = f"metadata must be None or a mapping that JSON can hold, not {value!r}"
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise TypeError(complaint)
    try:
        text = json.dumps(dict(value), allow_nan=False, ensure_ascii=False, default=_plain)
        plain: dict[str, Any] = json.loads(text.encode(), object_hook=_without_credentials)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{complaint}: {error}") from None
    return plain


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # numpy's and torch's numbers
        return value.tolist()
    raise TypeError(f"{type(value).__name__} has no form in JSON")


def _without_credentials(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_credentials(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_credentials(each) for each in value]
    return without_credentials(value) if isinstance(value, str) else value
