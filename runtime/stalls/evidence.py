"""From a verdict to its report: the record, the lines for the log, and the files."""

import functools
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from ...common.formatting import duration, printable, rank_list
from ...formats.run_folder import RunFolder
from ...formats.stall_report import TRAINING_THREAD, Frame, RankState, Stack, StallReport
from .snapshot import Snapshot
from .stacks import Frames, framework_of, with_source
from .verdict import StallVerdict
from .wording import CULPRIT, advice, culprit_clauses, whereabouts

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
        advice=advice(verdict),
        train_step=steps.most_common(1)[0][0] if steps else None,
        ranks=verdict.ranks,
        stacks=_grouped_stacks(snapshots, set(culprits)),
    )


def add_source(report: StallReport) -> StallReport:
    """Fill in each frame's line of code. This reads files, which can block."""
    fill = functools.cache(with_source)
    return replace(
        report,
        ranks=tuple(
            replace(rank, line=fill(rank.line)) if rank.line else rank for rank in report.ranks
        ),
        stacks=tuple(
            replace(stack, frames=tuple(map(fill, stack.frames))) for stack in report.stacks
        ),
    )


def log_text(report: StallReport) -> str:
    """What follows the verdict: the culprits' stacks, or else the most common one."""
    telling = [
        stack
        for stack in report.stacks
        if (stack.thread == TRAINING_THREAD or stack.thread.startswith("loader worker"))
        and (not report.culprits or set(stack.ranks) & set(report.culprits))
    ]
    shown = telling[: _MOST_LOGGED_STACKS if report.culprits else 1]
    stacks = [_stack_text(stack, fold=True) for stack in shown]
    return "\n".join([*stacks, f"  Next: {report.advice}"])


def write_report(folder: RunFolder, name: str, report: StallReport) -> None:
    """`name` ends in .json. A .txt twin is there for reading."""
    folder.write_json(name, vars(report))
    sections = [
        f"{printable(report.message)}\nNext: {report.advice}",
        _ranks_text(report.ranks),
        *(_stack_text(stack, fold=False) for stack in report.stacks),
    ]
    text = "\n\n".join(sections) + "\n"
    folder.write_bytes(name.removesuffix(".json") + ".txt", text.encode(errors="replace"))


def _grouped_stacks(snapshots: Sequence[Snapshot], culprits: set[int]) -> tuple[Stack, ...]:
    having: dict[tuple[str, Frames], list[int]] = defaultdict(list)
    for snapshot in snapshots:
        for thread, frames in snapshot.stacks.items():
            if frames:
                having[thread, frames].append(snapshot.state.rank)

    def interest(stack: Stack) -> tuple[bool, bool, int]:
        return culprits.isdisjoint(stack.ranks), stack.thread != TRAINING_THREAD, -len(stack.ranks)

    stacks = (Stack(tuple(ranks), thread, frames) for (thread, frames), ranks in having.items())
    return tuple(sorted(stacks, key=interest))


def _stack_text(stack: Stack, fold: bool) -> str:
    thread = "training thread" if stack.thread == TRAINING_THREAD else stack.thread
    lines = [f"  Stack of {rank_list(stack.ranks)}, {thread} (most recent call last):"]
    outer, innermost = stack.frames[:-1], stack.frames[-1:]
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


def _ranks_text(ranks: Sequence[RankState]) -> str:
    lines = []
    for rank in ranks:
        line = f"  rank {rank.rank}: {rank.activity}"
        if rank.seconds is not None:
            line += f" for {duration(rank.seconds)}"
        if rank.host is not None:
            line += f", {whereabouts(rank)} (host {rank.host}, pid {rank.pid})"
        if call := rank.collective:
            line += f"; {'last ran' if call.finished else 'waits in'} {call}"
            line += f", sizes {[list(size) for size in call.sizes]}" if call.sizes else ""
        lines.append(printable(line))
    return "\n".join(lines)
