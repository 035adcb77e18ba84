"""From a verdict to its report: the record, and its text for the log and for a file."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from ...common.formatting import duration, printable, rank_list
from ...common.grouping import group_by
from ...formats.stall_report import TRAINING_THREAD, Frame, RankState, Stack, StallReport
from .calls import UNNAMED
from .lines import framework_of
from .snapshot import Frames, Snapshot
from .verdict import StallVerdict
from .wording import ADVICE, CULPRIT, culprit_clauses, whereabouts

_MOST_LOGGED_STACKS = 3


def build_report(run_id: str, verdict: StallVerdict, snapshots: Sequence[Snapshot]) -> StallReport:
    culprits = tuple(culprit.rank for culprit in verdict.culprits)
    steps = Counter(rank.train_step for rank in verdict.culprits or verdict.ranks)
    del steps[None]
    return StallReport(
        run_id=run_id,
        time=time.time(),
        cause=verdict.cause,
        culprits=culprits,
        message=CULPRIT + culprit_clauses(verdict),
        advice=ADVICE[verdict.cause],
        train_step=steps.most_common(1)[0][0] if steps else None,
        ranks=verdict.ranks,
        stacks=grouped_stacks(snapshots, set(culprits)),
    )


def log_text(report: StallReport) -> str:
    """What follows the verdict: the culprits' stacks, or else the most common one."""
    telling = [
        stack
        for stack in report.stacks
        if is_of_training(stack)
        and (not report.culprits or set(stack.ranks) & set(report.culprits))
    ]
    shown = telling[: _MOST_LOGGED_STACKS if report.culprits else 1]
    stacks = [stack_text(stack, fold=True) for stack in shown]
    return "\n".join([*stacks, f"  Next: {report.advice}"])


def is_of_training(stack: Stack) -> bool:
    return stack.thread == TRAINING_THREAD or stack.thread.startswith("loader worker")


def whole_text(report: StallReport) -> str:
    heading = f"{printable(report.message)}\nNext: {report.advice}"
    stacks = (stack_text(stack, fold=False) for stack in report.stacks)
    return "\n\n".join([heading, ranks_text(report.ranks), *stacks]) + "\n"


def grouped_stacks(snapshots: Sequence[Snapshot], culprits: set[int]) -> tuple[Stack, ...]:
    having: dict[tuple[str, Frames], list[int]] = defaultdict(list)
    for snapshot in snapshots:
        for thread, frames in snapshot.stacks.items():
            if frames:
                having[thread, frames].append(snapshot.state.rank)

    def interest(stack: Stack) -> tuple[bool, bool, int]:
        return culprits.isdisjoint(stack.ranks), stack.thread != TRAINING_THREAD, -len(stack.ranks)

    stacks = (Stack(tuple(ranks), thread, frames) for (thread, frames), ranks in having.items())
    return tuple(sorted(stacks, key=interest))


def stack_text(stack: Stack, fold: bool) -> str:
    thread = "training thread" if stack.thread == TRAINING_THREAD else stack.thread
    lines = [f"  Stack of {rank_list(stack.ranks)}, {thread} (most recent call last):"]
    # Our timer around torch's wait would look like the place of the hang.
    shown = [frame for frame in stack.frames if frame.function != "stand_in"]
    outer, innermost = shown[:-1], shown[-1:]
    for is_framework, run in groupby(outer, lambda frame: fold and bool(framework_of(frame))):
        frames = list(run)
        if is_framework and len(frames) > 1:
            names = ", ".join(dict.fromkeys(str(framework_of(frame)) for frame in frames))
            lines.append(f"    ... {len(frames)} frames of {names}")
        else:
            lines += _frame_lines(frames)
    return "\n".join(map(printable, [*lines, *_frame_lines(innermost)]))


def _frame_lines(frames: Sequence[Frame]) -> Iterator[str]:
    for frame in frames:
        yield f'    File "{frame.file}", line {frame.line}, in {frame.function}'
        if frame.code:
            yield f"      {frame.code}"


def ranks_text(ranks: Sequence[RankState]) -> str:
    """Ranks of which the same is known share a line."""
    alike = group_by(ranks, lambda rank: printable(_standing(rank)))
    return "\n".join(
        f"  {rank_list(r.rank for r in those)}: {text}" for text, those in alike.items()
    )


def _standing(rank: RankState) -> str:
    text: str = rank.activity
    if rank.seconds is not None:
        text += f" for {duration(rank.seconds)}"
    if rank.host is not None:
        text += f", {whereabouts(rank)} (host {rank.host}, pid {rank.pid})"
    elif rank.activity in ("silent", "unwatched") and rank.note:
        text = rank.note
    if (call := rank.collective) and not (call.finished and call.operation == UNNAMED):
        text += f"; {'last ran' if call.finished else 'waits in'} {call}"
        text += f", sizes {[list(size) for size in call.sizes]}" if call.sizes else ""
    return text
