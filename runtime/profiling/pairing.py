"""Gives gloo's events in a trace the group and sequence number that they lack."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ...common.grouping import group_by
from ...formats.trace import GlooLabel

_POINT_TO_POINT = ("gloo:send", "gloo:recv", "gloo:recvAnySource")
_CLOCK_ERROR_NS = 20_000  # The profiler converts its own ticks to the wall clock.


class Issued(NamedTuple):
    """A collective as the flight recorder saw it being issued."""

    group: str
    sequence: int
    name: str
    elements: int
    time_ns: int


class GlooEvent(NamedTuple):
    """A collective as the trace has it, on a worker thread."""

    id: int
    thread: int
    name: str
    elements: int | None  # None: sizes were not recorded.
    time_ns: int


class GlooCalls(NamedTuple):
    issued: list[Issued]
    group_of_thread: dict[int, str]  # Empty if unknown.
    peer_group: str | None  # The group of all sends and receives, if only one had any.


def label_events(events: list[GlooEvent], calls: GlooCalls) -> list[GlooLabel]:
    """The `collectives` of a trace's metadata. An event that fits no call is left out.

    Workers of different groups start in any order, so only calls of one group, operation and
    size are compared. A call or an event that is missing then costs nothing but itself.
    """
    labels: dict[int, tuple[str, int | None]] = {}
    if calls.peer_group is not None:
        labels = {e.id: (calls.peer_group, None) for e in events if e.name in _POINT_TO_POINT}
    unpaired = sorted(calls.issued, key=lambda call: call.time_ns)
    for with_size in (True, False):  # A few operations give their size in two ways.
        left = sorted((e for e in events if e.id not in labels), key=lambda e: e.time_ns)
        pairs = dict(_pairs(left, unpaired, calls.group_of_thread, with_size))
        labels |= {event.id: (call.group, call.sequence) for call, event in pairs.items()}
        unpaired = [call for call in unpaired if call not in pairs]
    return [GlooLabel(id_, group, seq) for id_, (group, seq) in labels.items()]


def _pairs(
    events: list[GlooEvent], issued: list[Issued], group_of_thread: dict[int, str], with_size: bool
) -> Iterator[tuple[Issued, GlooEvent]]:
    def kind(item: GlooEvent | Issued) -> Hashable:
        group = item.group if isinstance(item, Issued) else group_of_thread.get(item.thread)
        return group if group_of_thread else None, item.name, item.elements if with_size else None

    calls_by_kind = group_by(issued, kind)
    for key, alike in group_by(events, kind).items():
        calls = calls_by_kind[key]
        if len(calls) == len(alike):
            yield from zip(calls, alike, strict=True)
            continue
        for event in reversed(alike):  # Each belongs to the last free call before it.
            while calls and calls[-1].time_ns > event.time_ns + _CLOCK_ERROR_NS:
                calls.pop()
            if calls:
                yield calls.pop(), event
