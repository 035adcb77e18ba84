"""A window's verdict as plain lines, for the job log and the top of the terminal report."""

from ...common.formatting import micros, printable
from ...formats.analysis import Window

MOST_EVIDENCE = 3
MOST_ADVICE = 2
MOST_WARNINGS = 3


def verdict_lines(window: Window, *, complete: bool = False) -> list[str]:
    """Who held the others up, why we think so, what it cost and what to try.

    Short enough for a job log, unless `complete`. No line holds a control character.
    """
    verdict = window.verdict
    evidence, advice, warnings = verdict.evidence, verdict.advice, window.warnings
    if not complete:
        evidence, advice = evidence[:MOST_EVIDENCE], advice[:MOST_ADVICE]
        if len(warnings) > MOST_WARNINGS + 1:
            rest = f"{len(warnings) - MOST_WARNINGS} more notes are in analysis.json"
            warnings = [*warnings[:MOST_WARNINGS], rest]
    lines = [
        f"VERDICT for {describe_window(window)}: {verdict.headline}",
        *(f"  why:  {line}" for line in evidence),
        *(f"  cost: {line}" for line in _cost(window)),
        *(f"  try:  {line}" for line in advice),
        *(f"  note: {line}" for line in warnings),
    ]
    return [printable(line) for line in lines]


def describe_window(window: Window) -> str:
    """'steps 8-10 on 2 ranks', or 'step 10 on 2 of 128 ranks'."""
    if not window.steps:
        steps = "the whole trace"
    elif len(window.steps) == 1:
        steps = f"step {window.steps[0]}"
    else:
        steps = f"steps {min(window.steps)}-{max(window.steps)}"
    present = f"{len(window.ranks)} of " if len(window.ranks) != window.world_size else ""
    return f"{steps} on {present}{window.world_size} rank{'s' * (window.world_size != 1)}"


def _cost(window: Window) -> list[str]:
    saving, share = window.verdict.saving_us_per_step, window.verdict.saving_pct
    if not saving:
        return []
    period = "per step" if window.steps else "in this trace"
    of_period = "" if share is None else f" ({share:.0f}%)"
    return [f"mending it saves at most {micros(saving)} {period}{of_period}"]
