"""Sends and receives. One kernel can run a batch of them, to and from several peers."""

from typing import NamedTuple

import numpy as np

from ..arrays import split_by
from ..intervals import Flags, Ints
from .align import align_by_order
from .calls import FAR_APART_US, HOST_JITTER_US, HOST_TOLERANCE_US, UNKNOWN, Calls

SLOWEST_BYTES_PER_US = 100.0  # A healthy link does no worse than gigabit Ethernet.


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


def keep_to_the_message(calls: Calls, collective: Ints) -> None:
    """Take what a thread did between an isend or irecv and its wait() out of the call."""
    rows = calls.all[calls.paired & calls.on_host & (np.bincount(collective)[collective] == 2)]
    pairs = rows[np.argsort(collective[rows], kind="stable")].reshape(-1, 2)
    own, other = pairs.ravel(), pairs[:, ::-1].ravel()
    began = np.maximum(calls.start[own], calls.start[other])
    done = np.where(calls.held[other], began, np.maximum(calls.end[other], began))
    # The thread's work may be missing from the trace. But no send outlasts its receive, and inside
    # a host no message is on its way for long. Between hosts, a slow link's buffers may hold it.
    tail = calls.end[own] - np.maximum(calls.end[other], began)
    lingers = calls.receives[own] & ~calls.held[own] & (tail > FAR_APART_US + done - began)
    hosts = map(calls.hosts_of, calls.rank[pairs].tolist())
    one_host = np.repeat(np.array([len(h) == 1 and None not in h for h in hosts], np.bool_), 2)
    calls.lingers[own] = lingers & ~one_host
    calls.held[own] |= (lingers & one_host) | (calls.sends[own] & (tail > HOST_JITTER_US))
    cut = np.minimum(calls.end[own], done + HOST_TOLERANCE_US)
    calls.start[own] = np.minimum(calls.start[own] + calls.resumed[own], began)
    calls.end[own] = np.where(calls.held[own], cut, calls.end[own])
    calls.duration[own] = calls.end[own] - calls.start[own]
    # If both ends worked untraced, only the size shows that the message cannot have needed so long.
    needed = np.where(calls.size[own] > 0, calls.size[own] / SLOWEST_BYTES_PER_US, np.inf)
    calls.lingers[own] |= calls.sends[own] & (calls.end[own] - began > FAR_APART_US + needed)


def _merge(calls: Calls, leader: Ints, members: dict[int, list[int]], *rows: int) -> None:
    """Batches that exchange messages are one collective, which holds each rank once."""
    kept, other = (int(leader[row]) for row in rows)
    first, second = members.get(kept, [kept]), members.get(other, [other])
    if set(calls.rank[first].tolist()).isdisjoint(calls.rank[second].tolist()):
        members[kept] = first + second
        leader[second] = kept
