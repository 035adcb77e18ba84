"""The lines that a stall puts in the job log."""

from collections import defaultdict
from collections.abc import Sequence

from ...common.formatting import duration, rank_list
from ...formats.events import FindingKind
from ...formats.stall_report import Activity, Cause, Frame, RankState
from ..run.finding import Finding
from .timer import Reading
from .verdict import StallVerdict, by_collective

CULPRIT = "STALL culprit: "
_MOST_PARTIES = 3
_ADVICE: dict[Cause, str] = {
    "hang": "Look at what that line waits for: a file system, a lock, the network or a device.",
    "frozen": "Look at that rank's own log, and at its host's kernel log, memory and devices.",
    "left": "Give every rank the same number of batches, and stop all ranks at the same step.",
    "mismatch": "Make every rank run the same collectives in the same order: look for a branch "
    "that only some ranks take.",
    "late": "That rank is within its own limits: see why the others have to wait for it.",
    "collective": "Every member has joined it, so check the network and the devices, for example "
    "with `stepwatch probe`.",
    "unknown": "Look at the stacks in the report, and at the ranks that could not be asked.",
}
_BYSTANDERS: tuple[tuple[Activity, str, str], ...] = (
    ("silent", "does not answer", "do not answer"),
    ("left", "has left the loop", "have left the loop"),
    ("unwatched", "has no running TimeMonitor", "have no running TimeMonitor"),
    ("unreachable", "cannot be asked without the store", "cannot be asked without the store"),
)


def stall(rank: int, reading: Reading, work: str | None, times_out_in: float | None) -> Finding:
    phase, _, step = reading.position
    evidence = f"{duration(reading.seconds)} in {phase} at step {step} ({_usual(reading)})"
    evidence += f"; {work}" if work else ""
    if times_out_in is not None and times_out_in > 0:
        evidence += f"; its collective times out in {duration(times_out_in)}"
    return about_stay("stall", f"STALL on rank {rank}: ", evidence, rank, reading)


def slow(rank: int, reading: Reading, line: Frame | None, work: str | None) -> Finding:
    evidence = f"rank {rank}, {duration(reading.seconds)} in {reading.position.phase}"
    evidence += f" ({_usual(reading)})" + (f": {line}" if line else "")
    return about_stay("slow", "SLOW: ", evidence + (f"; {work}" if work else ""), rank, reading)


def recovered(rank: int, world_size: int, reading: Reading) -> Finding:
    evidence = f"after {duration(reading.seconds)}" + f" on rank {rank}" * (world_size > 1)
    return about_stay("recovered", "RECOVERED ", evidence, rank, reading)


def about_stay(
    kind: FindingKind, prefix: str, evidence: str, rank: int, reading: Reading
) -> Finding:
    (phase, _, step), figures = reading.position, {"seconds": round(reading.seconds, 3)}
    return Finding(
        kind=kind,
        prefix=prefix,
        evidence=evidence,
        train_step=step,
        ranks=(rank,),
        phase=phase,
        figures=figures,
    )


def _usual(reading: Reading) -> str:
    return "no usual time yet" if reading.usual is None else f"usual {duration(reading.usual)}"


def advice(verdict: StallVerdict) -> str:
    return _ADVICE[verdict.cause]


def culprit_clauses(verdict: StallVerdict) -> str:
    blamed = {culprit.rank for culprit in verdict.culprits}
    others = [rank for rank in verdict.ranks if rank.rank not in blamed]
    parties = by_collective(others)
    if verdict.culprits:
        clauses = [_accusation(verdict)]
    else:
        clauses = ["none" if verdict.cause == "collective" else "unknown"]
    for party in parties[:_MOST_PARTIES]:
        everyone = len(party) == len(verdict.ranks) > 1
        who = f"all {len(party)} ranks wait" if everyone else _subject(party, "waits", "wait")
        clauses.append(f"{who} in {party[0].collective}")
    if rest := [rank for party in parties[_MOST_PARTIES:] for rank in party]:
        clauses.append(f"{_subject(rest, 'waits', 'wait')} in other collectives")
    for activity, one, many in _BYSTANDERS:
        if those := [rank for rank in others if rank.activity == activity]:
            clauses.append(_subject(those, one, many))
    return "; ".join(clauses)


def whereabouts(rank: RankState) -> str:
    """'in data at step 841: dataset.py:57 in __getitem__', and what else is known."""
    place = f"in {rank.phase} at step {rank.train_step}"
    if rank.activity == "silent":
        heard = f"last heard {place}" if rank.phase else f"near step {rank.train_step}"
        place = f"does not answer ({rank.note}), {heard}"
    elif rank.activity == "left":
        place = f"left the loop ({rank.note}) {place}"
    if rank.line:
        place += f": {rank.line}"
    if worker := rank.worker:
        place += f", in loader worker {worker.index}, pid {worker.pid}, which is {worker.state}"
    return place


def _accusation(verdict: StallVerdict) -> str:
    alike: dict[tuple[str, str], list[RankState]] = defaultdict(list)
    for culprit in verdict.culprits:
        alike[str(culprit.phase), _offence(verdict.cause, culprit)].append(culprit)
    parties = list(alike.items())
    clauses = []
    for (_, offence), party in parties[:_MOST_PARTIES]:
        first = party[0]
        clauses.append(f"{_ranks(party)}, {offence}{_hosts(party)}")
        if first.note and first.activity not in ("silent", "left"):
            clauses[-1] += f", though {first.note}"
        if verdict.cause in ("left", "mismatch") and first.activity == "waiting":
            clauses[-1] += f", in a different collective: {first.collective}"
    if rest := [rank for _, party in parties[_MOST_PARTIES:] for rank in party]:
        clauses.append(f"and {_ranks(rest)}")
    return "; ".join(clauses)


def _offence(cause: Cause, rank: RankState) -> str:
    if cause == "left" and rank.activity == "waiting":
        return f"left the loop, {whereabouts(rank)}"
    return f"{whereabouts(rank)}, still {rank.activity}" if cause == "late" else whereabouts(rank)


def _hosts(ranks: Sequence[RankState]) -> str:
    hosts = list(dict.fromkeys(rank.host for rank in ranks if rank.host))
    more = len(hosts) - _MOST_PARTIES
    named = ", ".join(hosts[:_MOST_PARTIES]) + (f" and {more} more" if more > 0 else "")
    return f" (host {named})" if hosts else ""


def _ranks(ranks: Sequence[RankState]) -> str:
    return rank_list(rank.rank for rank in ranks)


def _subject(ranks: Sequence[RankState], one: str, many: str) -> str:
    return f"{_ranks(ranks)} {one if len(ranks) == 1 else many}"
