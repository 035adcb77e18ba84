"""Drop the events that the summary has no use for, without decoding them.

Kineto starts each event with its phase, category and name. Those first bytes are hashed for a
whole block at once, and each distinct opening is judged only once. Whatever is in doubt is kept.
"""

import re
from collections.abc import Callable
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

NAME_BYTES = 20  # An opening is judged by this much of its name.

_LAYOUT = re.compile(rb'\{(\s*)("ph":\s*")X(",\s*"cat":\s*")[^"]*(",\s*"name":\s*")')
_OPENING = re.compile(rb'X",\s*"cat":\s*"([^"\\]*)",\s*"name":\s*"([^"\\]*)("?)')
_LONGEST_CATEGORY = len("cuda_runtime")
_LAYOUT_WITHIN = 1 << 16
_SLOT_BITS = 16
_NEIGHBOURS = 3
_PH = int.from_bytes(b'"ph"', "little")

Positions = NDArray[np.intp]


class Choice(IntEnum):
    DROP = 0
    KEEP = 1
    KERNEL = 2  # A kernel is always kept.
    COLLECTIVE_KERNEL = 3  # It is kept, and so are the launches beside it.
    LAUNCH = 4  # Kineto writes a launch beside its kernel, so only a collective's are kept.


class Skimmer:
    """Called with a text and the range of some whole events; returns a JSON array of fewer."""

    def __init__(self, judge: Callable[[str, str], Choice]) -> None:
        self.dropped_any = False
        self._judge = judge
        self._layout: tuple[int, int, int] | None = None
        self._hashes = np.zeros(1 << _SLOT_BITS, np.uint64)
        self._choices = np.full(1 << _SLOT_BITS, Choice.KEEP, np.uint8)

    def __call__(self, text: bytes, start: int, end: int) -> bytes:
        self._layout = self._layout or _find_layout(text, start)
        if self._layout is None:
            return b"[%b]" % text[start:end]
        to_key, to_phase, width = self._layout

        data = np.frombuffer(text, np.uint8)
        # The last events lie too near the end to be looked at, and stay joined in one piece.
        braces = (data[start : max(start, end - to_phase - width)] == ord("{")).nonzero()[0]
        braces += start
        opens_event = _windows(text, "<u4")[braces + to_key] == _PH
        starts = braces[opens_event]
        if len(starts) < 2 or starts[0] != start:
            return b"[%b]" % text[start:end]

        phases = starts + to_phase
        timed = (data[phases] == ord("X")).nonzero()[0]
        choices = np.zeros(len(starts), np.uint8)
        choices[timed] = self._look_up(_windows(text, f"V{width}")[phases[timed]])
        keep = _to_keep(choices)
        # A brace that follows no key may open an event that is laid out in another way.
        others = braces[~opens_event]
        strays = others[(data[others - 1] != ord(":")) & (data[others - 2] != ord(":"))]
        keep[starts.searchsorted(strays) - 1] = True
        keep[-1] = True

        self.dropped_any = self.dropped_any or not keep.all()
        changes = np.append(keep[0], keep[1:] != keep[:-1]).nonzero()[0]
        edges = [*starts[changes].tolist(), end]
        runs = [text[first:last] for first, last in zip(edges[::2], edges[1::2], strict=True)]
        return b"".join([b"[", *runs, b"]"])

    def _look_up(self, openings: NDArray[np.void]) -> NDArray[np.uint8]:
        words = openings.view("<u8").reshape(len(openings), openings.itemsize // 8)
        hashes = (words ^ (words >> np.uint64(29))) @ _MULTIPLIERS[: words.shape[1]]
        slots = (hashes >> np.uint64(64 - _SLOT_BITS)).astype(np.intp)
        choices: NDArray[np.uint8] = self._choices[slots]
        if len(new := (self._hashes[slots] != hashes).nonzero()[0]):
            judged: dict[int, Choice] = {}
            new_hashes = hashes[new].tolist()
            for hashed, index in dict(zip(new_hashes, new.tolist(), strict=True)).items():
                judged[hashed] = self._choice(openings[index].tobytes())
                self._hashes[slots[index]] = hashed
                self._choices[slots[index]] = judged[hashed]
            choices[new] = np.frombuffer(bytes(map(judged.__getitem__, new_hashes)), np.uint8)
        return choices

    def _choice(self, opening: bytes) -> Choice:
        match = _OPENING.match(opening)
        if match is None:
            return Choice.KEEP
        category, name, closed = match.groups()
        # A long category leaves little of the name, but no such category is judged by names.
        if not closed and len(name) < NAME_BYTES and len(category) <= _LONGEST_CATEGORY:
            return Choice.KEEP
        return self._judge(category.decode(errors="replace"), name.decode(errors="replace"))


_MULTIPLIERS = np.array([pow(0x9E3779B97F4A7C15, n, 1 << 64) for n in range(1, 40)], np.uint64)


def _find_layout(text: bytes, start: int) -> tuple[int, int, int] | None:
    """The bytes from an event's brace to its first key and to its phase, and in an opening."""
    found = _LAYOUT.search(text, start, start + _LAYOUT_WITHIN)
    if found is None or len(found[0]) > 200:
        return None
    width = 1 + len(found[3]) + _LONGEST_CATEGORY + len(found[4]) + NAME_BYTES
    return found.start(2) - found.start(), found.end(2) - found.start(), width + -width % 8


def _windows(text: bytes, dtype: str) -> NDArray[np.void]:
    """An array whose item `i` is made of the bytes from `i` on."""
    return np.ndarray(len(text) - np.dtype(dtype).itemsize + 1, dtype, text, strides=(1,))


def _to_keep(choices: NDArray[np.uint8]) -> NDArray[np.bool_]:
    keep: NDArray[np.bool_] = choices != 0
    launches = (choices == int(Choice.LAUNCH)).nonzero()[0]
    # Where launches far outnumber kernels they are written apart, and any may be needed.
    if 0 < len(launches) <= 2 * np.count_nonzero(choices == int(Choice.KERNEL)):
        near = np.zeros(len(choices) + 2 * _NEIGHBOURS, bool)
        near[: 2 * _NEIGHBOURS] = near[-2 * _NEIGHBOURS :] = True
        collectives = (choices == int(Choice.COLLECTIVE_KERNEL)).nonzero()[0]
        near[collectives[:, None] + np.arange(2 * _NEIGHBOURS + 1)] = True
        keep[launches[1:]] = near[launches[1:] + _NEIGHBOURS]
    return keep
