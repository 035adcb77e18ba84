"""What the late rank did instead: where it spent more time than the ranks that waited for it."""

from collections import defaultdict

import numpy as np

from ...common.grouping import group_by
from ...formats.analysis import Activity
from ..arrays import median
from ..intervals import Intervals, covered, length, subtract, union
from ..metrics.blame import Blame
from ..metrics.split import Split
from ..metrics.times import RankTime
from ..summary import RankSummary, extents
from .straggler import Lateness

KERNELS = "GPU kernels"
UNTRACED = "untraced code"
EARLIER = "work from before its trace began"
COMPARED_RANKS = 15
LEAST_SHARE = 0.3  # A place or an event is named if it explains this share of the lateness.
TELLING_SHARE = 0.25  # An event is named if it covers this share of the others' waiting.
NEARLY = 0.8  # An inner event is named in place of an outer one if it covers this much of it.


def doing_instead(
    lateness: Lateness, split: Split, blame: Blame, times: dict[int, RankTime]
) -> list[Activity]:
    """The broad place first (a phase, GPU kernels or untraced code), then the event in it."""
    late = times[lateness.rank]
    peers = [times[rank] for rank in lateness.victims[:COMPARED_RANKS]]
    least = LEAST_SHARE * lateness.late_us
    places = _excess(_places(late), [_places(peer) for peer in peers], least)
    # A host that is ahead of its slow device has to block somewhere, so its phases prove nothing.
    on_device = places.get(KERNELS, 0) >= 2 * least
    if on_device:
        places = {KERNELS: places[KERNELS]}
    kind = "compute" if on_device else "host"
    own = _events(late, kind)
    events = _excess(own, [_events(peer, kind) for peer in peers], least)
    found = dict(sorted(places.items(), key=lambda pair: -pair[1]))
    if events:
        # Enclosing events share the excess of the one inside them, which says most.
        close = [name for name in events if events[name] >= NEARLY * max(events.values())]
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
    # This is greater than a peer's if the rank's trace started later, but did not end later.
    places[EARLIER] = time.start - time.end
    if time.summary.compute_source in ("kernels", "totals"):
        places[KERNELS] = length(time.compute)
    return places


def _events(time: RankTime, kind: str) -> dict[str, float]:
    """Time by name, without the time in which the rank only waited."""
    names, times = time.summary.span_times(kind)
    starts, ends = times.T + time.shift
    working = ends - starts - covered(time.exposed_wait, starts, ends)
    totals: dict[str, float] = defaultdict(float)
    for name, spent in zip(names, working.tolist(), strict=True):
        totals[name] += spent
    return totals


def _while_others_waited(late: RankTime, split: Split, blame: Blame) -> dict[str, float]:
    """Nothing took longer here than elsewhere, so say what ran just before it arrived."""
    calls = split.calls
    rows = calls.all[(blame.direct > 0) & (split.late_rank == late.rank)]
    arrivals = calls.start[split.waited_for[rows]] - late.shift
    stretches = union(arrivals - split.wait[rows], arrivals)
    phase, share, name = host_activity(late.summary, stretches)
    name = name if phase == "other" else phase
    return {name: share * length(stretches)} if name else {}


def host_activity(summary: RankSummary, stretches: Intervals) -> tuple[str, float, str | None]:
    """The host's main phase during `stretches`, its share, and the innermost event that tells."""
    if not (total := length(stretches)):
        return "other", 0.0, None

    def share(intervals: Intervals) -> float:
        return float(covered(intervals, *stretches.T).sum()) / total

    phases = {name: share(own) for name, own in summary.phases.items()}
    phases["other"] = 1 - sum(phases.values())
    phase = max(phases, key=phases.__getitem__)
    by_name = group_by((each for each in summary.spans if each.kind == "host"), lambda s: s.name)
    times = {name: union(*extents(spans).T) for name, spans in by_name.items()}
    shares = {name: share(own) for name, own in times.items()}
    enough = max(TELLING_SHARE, NEARLY * max(shares.values(), default=0.0))
    telling = [name for name in shares if shares[name] >= enough]
    innermost = min(telling, key=lambda name: length(times[name]), default=None)
    return phase, min(1.0, phases[phase]), innermost
