"""The findings on a job's pace, in words."""

import math

from ...analysis.diagnosis import cause_advice
from ...analysis.diagnosis.causes import HeavyStage, Turns
from ...common.formatting import duration, printable, rank_list
from ...formats.events import Loss
from ..run.finding import Finding
from . import pauses
from .layout import Equals
from .slow_rank import SlowRank

_IDLE_ADVICE = {
    "data": "Look at its loader: its workers, its disk, the size of its samples.",
    "other": "Look for work that only this rank does between steps: logging, callbacks.",
}
_PAUSE_ADVICE = {
    pauses.GARBAGE_COLLECTION: cause_advice.FOR_GARBAGE_COLLECTION,
    pauses.LOADER_WAITS: "try more loader workers, a larger prefetch_factor or faster storage",
    pauses.LOADER_RESTART: "set persistent_workers=True, or make the epochs longer",
    pauses.CHECKPOINTS: "save less often, or in the background, as with async_save",
    pauses.UNEXPLAINED: "look for logging, callbacks and I/O in those steps, and put "
    "`stepwatch.section` around what you suspect",
}


def of_straggler(
    slow: SlowRank, also: list[int], cost: float, host: str, fills_host: int, unit: str
) -> Finding:
    """`fills_host` is the number of the host's ranks if all are slow, and else 0."""
    why, advice = _reason(slow, unit)
    where = f"{host}, where all {fills_host} ranks are slow" if fills_host else host
    who = f"Host {host}" if fills_host else f"Rank {slow.rank}"
    return Finding(
        kind="straggler",
        prefix="STRAGGLER: ",
        headline=f"{who} is slower than the others in {slow.phase}",
        evidence=f"rank {slow.rank}, {slow.phase} {duration(slow.seconds)} against "
        f"{duration(slow.others_seconds)} on the others; costs {cost:.0%} of each "
        f"step{f'; also slow: {rank_list(also)}' if also else ''}. It runs on {where}. {why}",
        advice=advice,
        ranks=(slow.rank, *also),
        phase=slow.phase,
        figures={"culprit": slow.rank, "cost_share": round(cost, 4)},
    )


def _reason(slow: SlowRank, unit: str) -> tuple[str, str]:
    own, others = slow.amounts
    probe = "Run `stepwatch probe` there, and look for a throttled or shared device."
    compare = "Compare its batches' sizes with the others', then run `stepwatch probe` there."
    match slow.reason:
        case "starved":
            return (
                "It has an idle device, as it waits for a CPU",
                "Look for other processes or too many threads there.",
            )
        case "more work":
            return (
                f"It has more work: {own:,.0f} {unit} in a batch against {others:,.0f}",
                "Share the data out evenly.",
            )
        case "idle":
            held = "Look for what holds its host there: I/O, a lock, `.item()`, a slow CPU."
            return "It has an idle device for that time", _IDLE_ADVICE.get(slow.phase, held)
        case "slower device" if math.isnan(own + others):
            return "It has a slower device, unless its batches are larger", compare
        case "slower device" if unit == "samples":
            return "It has a slower device, unless its samples are larger: it has no more", compare
        case "slower device":
            return f"It has a slower device: its batches hold no more {unit}", probe
        case "one phase":
            return (
                f"It has more work in {slow.phase}: a slower device would slow both passes",
                f"Look for what only this rank computes or holds in {slow.phase}.",
            )
    return "Without the parts of its steps, more work looks like a slower device", compare


def stage_name(equals: Equals) -> str:
    return rank_list(equals.stages).replace("rank", "stage")


def of_heavy_stages(found: list[HeavyStage], layout: list[Equals]) -> Finding:
    worst, *rest = found
    equals = layout[worst.stage]
    also = "".join(f"; also heavier: {stage_name(layout[each.stage])}" for each in rest[:3])
    advice = _sentence(cause_advice.FOR_HEAVY_STAGE)
    if len(equals.ranks) == 1:
        advice += " It has no replica, so a slow device would look the same."
    return Finding(
        kind="imbalance",
        prefix="IMBALANCE: ",
        headline=f"Pipeline {stage_name(equals)} has more work than the other stages",
        evidence=f"{stage_name(equals)}, {rank_list(equals.ranks)}, works "
        f"{duration(worst.seconds)} against {duration(worst.others_seconds)}; "
        f"costs {worst.cost:.0%} of each step{also}",
        advice=advice,
        ranks=tuple(equals.ranks),
        figures={"cost_share": round(worst.cost, 4)},
    )


def of_turns(turns: Turns) -> Finding:
    return Finding(
        kind="imbalance",
        prefix="IMBALANCE: ",
        headline="Ranks take turns at being the slowest",
        evidence="ranks take turns, as their work differs from step to step; "
        f"costs {turns.cost:.0%} of each step. The slowest of a step works "
        f"{duration(turns.slowest_seconds)} against a mean of {duration(turns.mean_seconds)}",
        advice=_sentence(cause_advice.FOR_TURNS),
        figures={"cost_share": round(turns.cost, 4)},
    )


def of_pauses(cause: str, found: pauses.Recurrence, world_size: int) -> Finding:
    only = next(iter(found.ranks)) if len(found.ranks) == 1 else None
    where = "on one rank or another " if len(found.ranks) > 1 else "on all ranks "
    where = "" if world_size == 1 else where if only is None else f"on rank {only} "
    every = round(found.every_steps)
    advice = _PAUSE_ADVICE.get(cause, "do it less often, or in the background")
    return Finding(
        kind="pauses",
        prefix="PAUSES: ",
        headline=f"Training keeps pausing: {cause}",
        evidence=f"{cause}, {duration(found.seconds)} {where}every "
        f"{f'{every:,} steps' if every > 1 else 'step'}; costs {found.cost:.0%} of the time",
        advice=_sentence(advice),
        ranks=() if only is None or world_size == 1 else (only,),
        figures={"cost_share": round(found.cost, 4)},
    )


def losses_line(losses: list[Loss]) -> str:
    each = (f"{loss.cause} {loss.share:.0%} ({duration(loss.seconds)})" for loss in losses)
    return printable(f"largest losses of the training time: {'; '.join(each)}")


def _sentence(advice: str) -> str:
    return f"{advice[0].upper()}{advice[1:]}."
