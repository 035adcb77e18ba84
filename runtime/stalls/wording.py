"""The lines that a stall puts in the job log."""

from ...common.formatting import duration
from ...formats.events import FindingKind
from ...formats.stall_report import START_UP, Frame
from ..run.finding import Finding
from .timer import Reading


def stall(rank: int, reading: Reading, work: str | None, times_out_in: float | None) -> Finding:
    phase, _, step = reading.position
    evidence = f"{duration(reading.seconds)} in {phase}{_details(reading, f' at step {step}')}"
    evidence += f"; {work}" if work else ""
    if times_out_in is not None and times_out_in > 0:
        evidence += f"; its collective times out in {duration(times_out_in)}"
    return about_stay("stall", f"STALL on rank {rank}: ", evidence, rank, reading)


def slow(rank: int, reading: Reading, line: Frame | None, work: str | None) -> Finding:
    evidence = f"rank {rank}, {duration(reading.seconds)} in {reading.position.phase}"
    evidence += _details(reading) + (f": {line}" if line else "")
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


def _details(reading: Reading, step: str = "") -> str:
    usual = "no usual time yet" if reading.usual is None else f"usual {duration(reading.usual)}"
    return "" if reading.position.phase == START_UP else f"{step} ({usual})"
