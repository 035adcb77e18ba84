"""A verdict on a hang in words."""

from collections.abc import Sequence

from ...common.formatting import rank_list
from ...common.grouping import group_by
from ...formats.stall_report import START_UP, Activity, Cause, RankState
from .verdict import StallVerdict

CULPRIT = "STALL culprit: "
_MOST_PARTIES = 3
ADVICE: dict[Cause, str] = {
    "hang": "Look at what that rank waits for: a file system, a lock, the network or its loader.",
    "device": "Look at that host's kernel log for an Xid error, and at `nvidia-smi` there.",
    "frozen": "Look at that rank's own log, and at its host's kernel log, memory and devices.",
    "left": "Give every rank the same number of batches, and stop all ranks at the same step.",
    "mismatch": "Make every rank run the same collectives in the same order: look for a branch "
    "that only some ranks take.",
    "late": "That rank is within its own limits: see why the others have to wait for it.",
    "link": "Check the network between those two, and both devices, for example with "
    "`stepwatch probe`.",
    "collective": "No member is missing, so check the network and the devices, for example "
    "with `stepwatch probe`.",
    "unknown": "Look at the stacks in the report, and at the ranks of which nothing is known.",
}
_BYSTANDERS: tuple[tuple[Activity, str, str], ...] = (
    ("silent", "does not answer", "do not answer"),
    ("left", "has left the loop", "have left the loop"),
    ("unwatched", "has no running TimeMonitor", "have no running TimeMonitor"),
    ("unreachable", "cannot be asked without the store", "cannot be asked without the store"),
)


def culprit_clauses(verdict: StallVerdict) -> str:
    blamed = {culprit.rank for culprit in verdict.culprits}
    others = [rank for rank in verdict.ranks if rank.rank not in blamed]
    if verdict.culprits:
        clauses = [_accusation(verdict)]
    else:
        nobody = "none" if verdict.cause in ("collective", "link") else "unknown"
        clauses = [nobody, verdict.reason] if verdict.reason else [nobody]
    waiting = (rank for rank in others if rank.activity == "waiting" and rank.collective)
    parties = sorted(group_by(waiting, lambda r: str(r.collective)).values(), key=len, reverse=True)
    for party in parties[:_MOST_PARTIES]:
        everyone = len(party) == len(verdict.ranks) > 1
        who = f"all {len(party)} ranks wait" if everyone else _subject(party, "waits", "wait")
        clauses.append(f"{who} in {party[0].collective}")
    if rest := [rank for party in parties[_MOST_PARTIES:] for rank in party]:
        clauses.append(f"{_subject(rest, 'waits', 'wait')} in other calls")
    for activity, one, many in _BYSTANDERS:
        those = (rank for rank in others if rank.activity == activity)
        for note, party in group_by(those, _own_words).items():
            clauses.append(_subject(party, note or one, note or many))
    return "; ".join(clauses)


def whereabouts(rank: RankState) -> str:
    """'in data at step 841: dataset.py:57 in __getitem__', and what else is known."""
    if rank.phase is None and rank.host is None and rank.activity != "silent":
        return rank.note or (f"at {rank.line}" if rank.line else "")  # It is read from a dump.
    place = f"in {rank.phase}" + f" at step {rank.train_step}" * (rank.phase != START_UP)
    if rank.activity == "silent":
        near = "" if rank.train_step is None else f", near step {rank.train_step}"
        place = f"does not answer ({rank.note})" + (f", last heard {place}" if rank.phase else near)
    elif rank.activity == "left":
        place = f"left the loop ({rank.note}) {place}"
    if rank.line:
        place += f": {rank.line}"
    if worker := rank.worker:
        place += f", in loader worker {worker.index}, pid {worker.pid}, which is {worker.state}"
    return place


def _own_words(rank: RankState) -> str | None:
    return rank.note if rank.activity == "unwatched" else None


def _accusation(verdict: StallVerdict) -> str:
    parties = list(group_by(verdict.culprits, lambda each: _charge(verdict.cause, each)).items())
    clauses = []
    for charge, party in parties[:_MOST_PARTIES]:
        first = party[0]
        clauses.append(f"{_ranks(party)}, {charge}{_hosts(party)}")
        if first.note and first.phase and first.activity not in ("silent", "left", "waiting"):
            clauses[-1] += f", though {first.note}"
    if rest := [rank for _, party in parties[_MOST_PARTIES:] for rank in party]:
        clauses.append(f"and {_ranks(rest)}")
    return "; ".join(clauses)


def _charge(cause: Cause, rank: RankState) -> str:
    place = whereabouts(rank)
    if rank.offence is None:
        return f"{place}, still {rank.activity}" if cause == "late" else place
    if cause in ("mismatch", "left"):
        waits = " ".join(filter(None, (f"it now waits in {rank.collective}", rank.note)))
        return f"{rank.offence}; {waits}" + f", {place}" * bool(place)
    return rank.offence + f"; its host is {place}" * bool(rank.phase)


def _hosts(ranks: Sequence[RankState]) -> str:
    hosts = list(dict.fromkeys(rank.host for rank in ranks if rank.host))
    more = len(hosts) - _MOST_PARTIES
    named = ", ".join(hosts[:_MOST_PARTIES]) + (f" and {more} more" if more > 0 else "")
    return f" (host {named})" if hosts else ""


def _ranks(ranks: Sequence[RankState]) -> str:
    return rank_list(rank.rank for rank in ranks)


def _subject(ranks: Sequence[RankState], one: str, many: str) -> str:
    return f"{_ranks(ranks)} {one if len(ranks) == 1 else many}"
