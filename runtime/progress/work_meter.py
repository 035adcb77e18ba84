"""Counts a rank's samples and tokens, and makes rates of them. It never waits for a device."""

import sys
from collections import deque
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, NamedTuple

from ...common.guard import report_fault
from ..steps.recorder import Step

Work = Callable[[Any], Any]

_MOST_PARTS = 16
_MOST_UNREAD = 100_000
_RECENT_BATCHES = 16
_SEQUENCES = (list, tuple)
_MAPPINGS = (dict, Mapping)  # A plain dict is recognised far sooner.


class Rates(NamedTuple):
    """A second of training steps. None where nothing was counted."""

    samples: float | None = None
    tokens: float | None = None


class _Counted(NamedTuple):
    batches: int
    seconds: float
    samples: float
    tokens: float


class WorkMeter:
    def __init__(self, clock: Callable[[], float], history: int) -> None:
        self.work: Work | None = None
        self.at_next_batch: Callable[[], None] | None = None
        """Called once on the training thread, for what is not safe on any other."""
        self._clock, self._history = clock, history
        self._counts_samples = True
        self._unread: deque[tuple[float, float, float]] = deque(maxlen=_MOST_UNREAD)
        self._on_device: deque[tuple[Any, Any]] = deque(maxlen=_MOST_UNREAD)
        self._recent: deque[_Counted] = deque(maxlen=history)

    def count(self, batch: Any) -> None:
        """On the training thread, before the step that takes this batch has ended."""
        try:
            tokens = self._tokens_in(batch, self.work) if self.work else 0.0
            samples = samples_in(batch) if self._counts_samples else None
            if samples or tokens:
                self._unread.append((self._clock(), samples or 0, tokens))
            if once := self.at_next_batch:
                self.at_next_batch = None
                once()
        except Exception as error:  # noqa: BLE001
            self._counts_samples = False
            report_fault("counting a batch's samples", error)

    def add_steps(self, steps: list[Step]) -> None:
        unread, ended, samples, tokens = self._unread, steps[-1].ended, 0.0, 0.0
        while unread and unread[0][0] < ended:
            _, more_samples, more_tokens = unread.popleft()
            samples, tokens = samples + more_samples, tokens + more_tokens
        batches, seconds = sum(s.batches for s in steps), sum(s.seconds for s in steps)
        self._recent.append(_Counted(batches, seconds, samples, tokens))

    def rates(self) -> Rates:
        _, seconds, samples, tokens = self._last(self._history)
        return Rates(*(n / seconds if n and seconds else None for n in (samples, tokens)))

    def amounts(self) -> tuple[float, float]:
        """The samples and tokens in a mean step. Unlike rates, they compare across moments."""
        batches, _, samples, tokens = self._last(self._history)
        return samples / max(batches, 1), tokens / max(batches, 1)

    def recent_work(self) -> tuple[float, str] | None:
        """This rank's mean amount in a step, over its last few, and the unit."""
        batches, _, samples, tokens = self._last(_RECENT_BATCHES)
        if not (tokens or samples):
            return None
        return (tokens or samples) / batches, "tokens" if tokens else "samples"

    def _last(self, batches: int) -> _Counted:
        total = _Counted(0, 0.0, 0.0, 0.0)
        for each in reversed(list(self._recent)):
            total = _Counted(
                total.batches + each.batches,
                total.seconds + each.seconds,
                total.samples + each.samples,
                total.tokens + each.tokens,
            )
            if total.batches >= batches:
                break
        return total

    def _tokens_in(self, batch: Any, work: Work) -> float:
        try:
            amount = work(batch)
            if getattr(getattr(amount, "device", None), "type", "cpu") != "cpu":
                return self._without_waiting(amount)
            if not 0 <= (tokens := float(amount)) < float("inf"):
                raise ValueError(f"it must give a number from 0 up, not {amount!r}")
            return tokens
        except Exception as error:  # noqa: BLE001
            self.work = None
            report_fault("counting with work=", error)
            return 0.0

    def _without_waiting(self, amount: Any) -> float:
        """Start this count's copy to the host, and give the earlier counts that have arrived."""
        devices = sys.modules["torch"].get_device_module(amount.device)
        copy, arrived = amount.detach().to("cpu", non_blocking=True), devices.Event()
        arrived.record(devices.current_stream(amount.device))
        waiting, tokens = self._on_device, 0.0
        waiting.append((copy, arrived))
        while waiting and waiting[0][1].query():
            tokens += float(waiting.popleft()[0])
        return tokens


def samples_in(batch: Any, depth: int = 3) -> int | None:
    """The first dimension of the batch's first array, or the length of its lists of samples."""
    if shape := getattr(batch, "shape", None):
        return int(shape[0])
    if isinstance(batch, _SEQUENCES):
        parts = batch[:_MOST_PARTS]
    elif isinstance(batch, _MAPPINGS):
        parts = list(islice(batch.values(), _MOST_PARTS))
    else:
        return None
    for part in parts:
        if shape := getattr(part, "shape", None):
            return int(shape[0])
    # Images of different sizes come as a list, beside a list of as many targets.
    lengths = {len(part) if isinstance(part, _SEQUENCES) else 0 for part in parts}
    if len(lengths) == 1 and all(lengths):
        return lengths.pop()
    return next(filter(None, (samples_in(part, depth - 1) for part in parts if depth)), None)
