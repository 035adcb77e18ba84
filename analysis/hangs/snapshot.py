"""What is known of one rank when a hang is judged."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from ...formats.stall_report import Frame, RankState
from .calls import CallRecord, CommCall

Frames = tuple[Frame, ...]
DeviceFault = Literal["failed", "behind"]
"""It answers with an error, or has not finished work that came before any unfinished call."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    state: RankState
    stacks: dict[str, Frames] = field(default_factory=dict)
    is_certain: bool = True
    """False where a rank may be waiting in a call that we cannot see."""
    calls: CallRecord | None = None
    device: DeviceFault | None = None
    pauses: tuple[tuple[int, str], ...] = ()
    """Its last phases outside steps, each with the number of steps that were done by then."""
    history: Callable[[], Sequence[CommCall]] = tuple
    """Its last calls. They are needed of few ranks, and only for a mismatch."""

    def packed(self) -> bytes:
        bulky = (_squeezed(each) for each in (self.stacks, self.history()))
        small = self.state, self.is_certain, self.calls, self.device, self.pauses
        return msgspec.msgpack.encode((*small, *bulky))

    @classmethod
    def unpack(cls, data: bytes) -> Snapshot:
        state, is_certain, calls, device, pauses, stacks, history = _decoder.decode(data)
        later = functools.partial(_unpack_history, history)
        return cls(state, _unpack_stacks(stacks), is_certain, calls, device, pauses, later)


_decoder = msgspec.msgpack.Decoder(
    tuple[
        RankState,
        bool,
        CallRecord | None,
        DeviceFault | None,
        tuple[tuple[int, str], ...],
        bytes,
        bytes,
    ]
)


def _squeezed(value: object) -> bytes:
    return zlib.compress(msgspec.json.encode(value))


@functools.lru_cache(maxsize=64)
def _unpack_stacks(packed: bytes) -> dict[str, Frames]:
    """Thousands of ranks have the same stacks, and share one copy."""
    return msgspec.json.decode(zlib.decompress(packed), type=dict[str, Frames])


def _unpack_history(packed: bytes) -> list[CommCall]:
    return msgspec.json.decode(zlib.decompress(packed), type=list[CommCall])
