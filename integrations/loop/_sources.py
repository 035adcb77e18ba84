"""What `run.train`, `run.evaluate` and `run.data` return in place of the job's own objects."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

_Batch = TypeVar("_Batch")


@dataclass(eq=False)
class _Proxy:
    """Has its source's length and attributes, for progress bars and `sampler.set_epoch`."""

    _source: Any

    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        return bool(self._source)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)


@dataclass(eq=False)
class TrackedLoader(_Proxy, Generic[_Batch]):
    _walk: Callable[[Iterable[_Batch]], Iterator[_Batch]]

    def __iter__(self) -> Iterator[_Batch]:
        return self._walk(self._source)


@dataclass(eq=False)
class TrackedIterator(TrackedLoader[_Batch]):
    """For a source that `next` works on. All those calls together make one pass."""

    _pass: Iterator[_Batch] | None = None

    def __next__(self) -> _Batch:
        if self._pass is None:
            self._pass = iter(self)
        return next(self._pass)


@dataclass(eq=False)
class TrackedSource(_Proxy):
    """`_fetch` times a call, and is told whether that gives a batch."""

    _fetch: Callable[[Callable[[], Any], bool], Any]

    def __iter__(self) -> "TrackedSource":
        return TrackedSource(self._fetch(partial(iter, self._source), False), self._fetch)

    def __next__(self) -> Any:
        return self._fetch(partial(next, self._source), True)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._fetch(partial(self._source, *args, **kwargs), True)
