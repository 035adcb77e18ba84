"""Sends and receives. One kernel can run a batch of them, to and from several peers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..arrays import least_by, split_by
from ..intervals import Flags, Ints
from .align import align_by_order
from .calls import HOST_JITTER_US, HOST_TOLERANCE_US, UNKNOWN, Calls


class Legs(NamedTuple):
    """One row for each call's part in a message whose two ends are known."""

    call: Ints
    source: Ints
    target: Ints
    size: Ints
    sends: Flags


def find_legs(calls: Calls) -> Legs:
    sizes: dict[tuple[int, bool, int], int] = {}
    for row in calls.all[calls.paired].tolist():
        if calls.sends[row] or calls.receives[row]:
            sizes[row, bool(calls.sends[row]), int(calls.peer[row])] = int(calls.size[row])
        for part in calls.records[row].transfers:
            if part.peer is not None and part.operation != "send_recv":
                key = row, part.operation == "send", part.peer
                sizes[key] = sizes.get(key, 0) + (part.bytes or 0)
    rows = [
        (row, sends, peer, min(size, 2**62))
        for (row, sends, peer), size in sizes.items()
        if 0 <= peer < calls.world_size and peer != calls.rank[row]
    ]
    call, sends, peer, size = np.array(rows, dtype=np.int64).reshape(-1, 4).T
    rank = calls.rank[call]
    return Legs(call, np.where(sends, rank, peer), np.where(sends, peer, rank), size, sends == 1)


def match_messages(calls: Calls, leader: Ints) -> None:
    """Messages from one rank to another arrive in the order in which they were sent."""
    legs = find_legs(calls)
    size = legs.size if (legs.size > 0).all() else np.full_like(legs.size, UNKNOWN)
    usable = np.flatnonzero(calls.finished[legs.call])
    members: dict[int, list[int]] = {}
    scratch = leader.copy()
    for rows in split_by(usable, legs.source, legs.target, size, calls.on_host[legs.call]):
        sends, receives = legs.call[rows[legs.sends[rows]]], legs.call[rows[~legs.sends[rows]]]
        own = np.append(sends, receives)
        scratch[own] = own
        align_by_order(calls, [sends, receives], scratch)
        sent = dict(zip(scratch[sends].tolist(), sends.tolist(), strict=True))
        for receive, found in zip(receives.tolist(), scratch[receives].tolist(), strict=True):
            if found in sent:
                _merge(calls, leader, members, sent[found], receive)


def end_with_the_message(calls: Calls, collective: Ints) -> None:
    """Gloo times an isend or irecv until it is waited for, which may be after another one's wait.

    Where a thread has several open, each is taken to end when its other side had.
    """
    rows = calls.all[calls.paired & calls.on_host & (np.bincount(collective)[collective] == 2)]
    if not len(rows):
        return
    first_end = calls.end[least_by(collective, calls.end)][collective]
    last_start = calls.start[least_by(collective, -calls.start)][collective]
    for own in split_by(calls.all[calls.paired & calls.on_host], calls.rank, calls.lane):
        own = own[np.argsort(calls.end[own])]
        behind_another = own[1:][calls.end[own[:-1]] > calls.start[own[1:]]]
        held = np.intersect1d(behind_another, rows)
        done = np.maximum(first_end[held], last_start[held])
        late = calls.end[held] - done > HOST_JITTER_US
        calls.end[held[late]] = done[late] + HOST_TOLERANCE_US
    calls.duration[rows] = calls.end[rows] - calls.start[rows]


def _merge(calls: Calls, leader: Ints, members: dict[int, list[int]], *rows: int) -> None:
    """Batches that exchange messages are one collective, which holds each rank once."""
    kept, other = (int(leader[row]) for row in rows)
    first, second = members.get(kept, [kept]), members.get(other, [other])
    if set(calls.rank[first].tolist()).isdisjoint(calls.rank[second].tolist()):
        members[kept] = first + second
        leader[second] = kept
