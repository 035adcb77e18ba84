"""A run's progress, and where its time went, for the job log and the framework's logger."""

import math
from collections.abc import Collection

from ...common.formatting import duration
from ...formats.events import Communication
from ...formats.progress import Progress

_LEAST_SHARE_SHOWN = 0.005
_MOST_PHASES_SHOWN = 7


def progress_line(progress: Progress, section_status: str | None = None) -> str:
    parts = []
    if progress.percent is not None:
        parts.append(f"{math.floor(progress.percent * 10 + 1e-6) / 10:.1f}%")
    if progress.stage == "fit":
        parts.append(f"epoch {_out_of(progress.epoch, progress.epochs)}")
        parts.append(f"step {_out_of(progress.train_step, progress.train_steps)}")
    else:
        parts.append(f"{progress.stage} step {_out_of(progress.step, progress.steps)}")
    if progress.step_seconds is not None:
        parts.append(f"{duration(progress.step_seconds)}/step")
    if rate := throughput(progress.samples_per_second, progress.tokens_per_second):
        parts.append(rate)
    if progress.state in ("failed", "interrupted"):
        parts.append(progress.state)
    elif progress.eta_seconds is None:
        parts.append("ETA unknown")
    else:
        eta = duration(progress.eta_seconds) if progress.eta_seconds else "0 s"
        lacks_validation = progress.steps is None and progress.train_steps is not None
        parts.append(f"ETA {eta}" + " plus validation" * lacks_validation)
    if progress.state == "stalled":
        parts.append(f"stalled in {progress.phase}")
    elif section_status:
        parts.append(f"{progress.phase}: {section_status}")
    return " | ".join(parts)


def throughput(samples: float | None, tokens: float | None) -> str:
    rates = {"samples": samples, "tokens": tokens}
    return ", ".join(f"{rounded(rate)} {unit}/s" for unit, rate in rates.items() if rate)


def rounded(rate: float) -> str:
    """Three figures: 0.25, 412, 12.3k, 1.2M."""
    for prefix in ("", "k", "M"):
        if rate < 999.5:
            return f"{rate:.3g}{prefix}"
        rate /= 1000
    return f"{rate:.3g}G"


def summary_lines(
    heading: str,
    wall_seconds: float,
    productive_share: float | None,
    phase_seconds: dict[str, float],
    communication: Communication | None,
    sections: Collection[str] = (),
) -> list[str]:
    largest_first = sorted(phase_seconds.items(), key=lambda item: -item[1])
    shares = ", ".join(
        f"{phase} {seconds / wall_seconds:.0%}"
        for phase, seconds in largest_first[:_MOST_PHASES_SHOWN]
        if seconds > wall_seconds * _LEAST_SHARE_SHOWN
    )
    productive = "" if productive_share is None else f", {productive_share:.0%} productive"
    lines = [f"{heading} after {duration(wall_seconds)}{productive}: {shares}"]
    named = [f"{name} {duration(seconds)}" for name, seconds in largest_first if name in sections]
    if named:
        more = len(named) - _MOST_PHASES_SHOWN
        lines.append(
            f"sections: {', '.join(named[:_MOST_PHASES_SHOWN])}" + f" and {more} more" * (more > 0)
        )
    if communication and communication.comm_seconds is not None:
        line = (
            f"gradient all-reduce: {duration(communication.comm_seconds)} in the last sampled step"
        )
        if communication.exposed_seconds is not None:
            line += f", {duration(communication.exposed_seconds)} of it not hidden behind backward"
        lines.append(line)
    return lines


def logger_figures(progress: Progress, communication: Communication | None) -> dict[str, float]:
    values = {"percent": progress.percent, "eta_seconds": progress.eta_seconds}
    if parts := progress.phase_seconds:
        values["step_seconds"] = sum(parts.values())
        values |= {f"{phase}_seconds": seconds for phase, seconds in parts.items()}
    values["samples_per_second"] = progress.samples_per_second
    values["tokens_per_second"] = progress.tokens_per_second
    if communication:
        values["comm_seconds"] = communication.comm_seconds
        values["comm_overlap_seconds"] = communication.overlap_seconds
        values["comm_exposed_seconds"] = communication.exposed_seconds
    return {f"stepwatch/{name}": value for name, value in values.items() if value is not None}


def _out_of(count: int, total: int | None) -> str:
    return str(count) if total is None else f"{count}/{total}"
