"""What the late rank did instead: where it spent more time than the ranks that waited for it."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from ...formats.analysis import Activity
from ..arrays import median
from ..intervals import covered, length, subtract, union
from ..metrics.blame import Blame
from ..metrics.split import Split
from ..metrics.times import RankTime
from .straggler import Lateness

KERNELS = "GPU kernels"
UNTRACED = "untraced code"
EARLIER = "work from before its trace began"
COMPARED_RANKS = 15
LEAST_SHARE = 0.3  # Of the lateness, for something to be named.


def doing_instead(
    lateness: Lateness, split: Split, blame: Blame, times: dict[int, RankTime]
) -> list[Activity]:
    """The broad place first (a phase, GPU kernels or untraced code), then the event in it."""
    late = times[lateness.rank]
    peers = [times[rank] for rank in lateness.victims[:COMPARED_RANKS]]
    least = LEAST_SHARE * lateness.late_us
    places = _excess(_places(late), [_places(peer) for peer in peers], least)
    # A host that is ahead of its slow device blocks somewhere, which proves nothing about it.
    on_device = places.get(KERNELS, 0) >= 2 * least
    if on_device:
        places = {KERNELS: places[KERNELS]}
    kind = "compute" if on_device else "host"
    own = _events(late, kind)
    events = _excess(own, [_events(peer, kind) for peer in peers], least)
    found = dict(sorted(places.items(), key=lambda pair: -pair[1]))
    if events:
        # Enclosing events share the excess of the one inside them, which says most.
        close = [name for name in events if events[name] >= 0.8 * max(events.values())]
        innermost = min(close, key=own.__getitem__)
        found.setdefault(innermost, events[innermost])
    return [
        Activity(name=name, time_us=round(time, 3))
        for name, time in (found or _while_others_waited(late, split, blame)).items()
    ]


def _excess(own: dict[str, float], peers: list[dict[str, float]], least: float) -> dict[str, float]:
    extra = {name: own[name] - median([peer.get(name, 0.0) for peer in peers]) for name in own}
    return {name: time for name, time in extra.items() if time >= least}


def _places(time: RankTime) -> dict[str, float]:
    places = {
        name: length(subtract(time.phase(name), time.exposed_wait)) for name in time.summary.phases
    }
    places[UNTRACED] = length(subtract(np.array([[time.start, time.end]]), time.traced()))
    places[EARLIER] = time.start - time.end  # Exceeds a peer's if only the start was later.
    if time.summary.compute_source == "kernels":
        places[KERNELS] = length(time.compute)
    return places


def _events(time: RankTime, kind: str) -> dict[str, float]:
    """Time by name, without the time in which the rank only waited."""
    spans = [span for span in time.summary.spans if span.kind == kind]
    starts, ends = (
        np.array([(span.start, span.end) for span in spans]).reshape(-1, 2).T + time.shift
    )
    working = ends - starts - covered(time.exposed_wait, starts, ends)
    totals: dict[str, float] = defaultdict(float)
    for span, spent in zip(spans, working.tolist(), strict=True):
        totals[span.name] += spent
    return totals


def _while_others_waited(late: RankTime, split: Split, blame: Blame) -> dict[str, float]:
    """Nothing took longer here than elsewhere, so say what ran just before it arrived."""
    calls = split.calls
    rows = calls.all[(blame.direct > 0) & (calls.rank[split.waited_for] == late.rank)]
    arrivals = calls.start[split.waited_for[rows]] - late.shift
    stretches = union(arrivals - split.wait[rows], arrivals)
    activity = late.summary.activity(stretches)
    name = activity.name if activity.phase == "other" else activity.phase
    return {name: activity.share * length(stretches)} if name else {}
