"""All the results for one window."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from ..formats.analysis import (
    Device,
    RankResult,
    RankStepResult,
    StepResult,
    Straggler,
    Verdict,
    Window,
)
from .arrays import split_by, sum_by
from .diagnosis.imbalance import find_imbalance
from .diagnosis.notes import window_notes
from .diagnosis.straggler import find_straggler
from .diagnosis.straggler_activity import doing_instead
from .diagnosis.verdict import Diagnosis
from .matching.by_behaviour import with_inferred_collectives
from .matching.match import Matching, match
from .metrics.blame import Blame, assign_blame, wait_matrix
from .metrics.links import measured_links, modelled_links, profiled_links
from .metrics.split import Split
from .metrics.timeline import build_timeline
from .metrics.times import Fields, RankTime, mean_times
from .metrics.traffic import TrafficTable
from .summary import RankSummary


def analyze_window(summaries: Sequence[RankSummary]) -> Window:
    """`summaries` is one item of `split_windows`."""
    summaries, inferred = with_inferred_collectives(summaries)
    matching = match(summaries)
    calls, split = matching.calls, Split(matching)
    times = {r: RankTime(each, matching.shifts[r], split) for r, each in calls.summaries.items()}
    blame = assign_blame(split, times)
    ranks = _ranks(matching, split, blame, times)
    steps, rank_steps = _steps(split, blame, times)

    straggler = None
    lateness, imbalance = find_straggler(split, blame, times), find_imbalance(split, times)
    stage = imbalance.stage
    if lateness and stage and len(stage.ranks) > 1 and lateness.rank in stage.ranks:
        lateness = None  # Its whole stage is as late as it is.
    if lateness:
        late = next(each for each in ranks if each.rank == lateness.rank)
        straggler = Straggler(
            rank=late.rank,
            caused_wait_us=late.caused_wait_us or 0.0,
            host=late.host,
            share_pct=round(100 * (late.caused_wait_us or 0.0) / float(blame.wait.sum()), 2),
            last_in=late.last_in,
            collectives=late.matched,
            doing=doing_instead(lateness, split, blame, times),
        )

    table = TrafficTable(split)
    slow_groups = table.slow_groups()
    links, slow_links = profiled_links(calls)
    if not links:
        links, slow_links = measured_links(split)
        links += modelled_links(table, slow_groups)
    missing = [rank for rank in range(calls.world_size) if rank not in times]
    window = Window(
        steps=[step.step for step in steps],
        world_size=calls.world_size,
        missing_ranks=missing,
        warnings=window_notes(matching, split, missing, inferred),
        straggler=straggler,
        ranks=ranks,
        verdict=Verdict(kind="unknown", headline=""),
        run_id=summaries[0].run_id,
        backend=summaries[0].backend,
        device=_device(matching),
        duration_us=round(max(time.end for time in times.values()), 3),
        step_us=round(sum(each.duration_us for each in steps) / len(steps), 3) if steps else None,
        transfer_is_upper_bound=bool(
            missing
            or calls.lingers.any()
            or any(group.size is None for group in calls.groups)
            or ((split.ranks > 1) & (split.ranks < split.members)).any()
        ),
        step_results=steps,
        rank_steps=rank_steps,
        groups=table.groups(slow_groups),
        operations=table.operations(),
        collectives=table.costliest(),
        waits=wait_matrix(split, blame),
        links=sorted(links, key=lambda link: (link.source, link.target, link.kind)),
        timeline=build_timeline(split, times, steps, lateness.rank if lateness else None),
        inferred_kernels=inferred,
        metadata=summaries[0].metadata.metadata if summaries[0].metadata else {},
    )
    by_name = {calls.groups[group].name: lost for group, lost in slow_groups.items()}
    diagnosis = Diagnosis(window, split, times, lateness, by_name, slow_links, imbalance)
    window.verdict = diagnosis.verdict()
    return window


def _device(matching: Matching) -> Device:
    named = (each.device for each in matching.calls.summaries.values() if each.device != "cpu")
    return next(named, "cpu" if matching.calls.on_host.all() else "gpu")


def _ranks(
    matching: Matching, split: Split, blame: Blame, times: dict[int, RankTime]
) -> list[RankResult]:
    calls, results = split.calls, []
    caused = sum_by(blame.cause, blame.wait, calls.world_size)
    waited = sum_by(split.collective, split.wait) > 0
    last_in = Counter(calls.rank[split.last[waited]].tolist())
    for rank, summary in calls.summaries.items():
        rows, offset = calls.of_rank[rank], matching.offsets[rank]
        matched = int(split.matched[rows].sum())
        sizes = [size for size in calls.size[rows].tolist() if size >= 0]
        results.append(
            RankResult(
                rank=rank,
                collectives=len(rows),
                matched=matched,
                bytes=sum(sizes) if sizes else None,
                caused_wait_us=round(float(caused[rank]), 3) if matched else None,
                last_in=last_in[rank],
                host=summary.host,
                source=summary.path,
                clock_offset_us=None if offset is None else round(offset, 3) + 0.0,
                shift_us=round(matching.shifts[rank] - summary.file_origin_us, 3),
                **times[rank].figures,
            )
        )
    return results


def _steps(
    split: Split, blame: Blame, times: dict[int, RankTime]
) -> tuple[list[StepResult], list[RankStepResult]]:
    by_step: dict[int, list[Fields]] = defaultdict(list)
    starts: dict[int, float] = defaultdict(lambda: np.inf)
    rank_steps = []
    for rank, time in times.items():
        counts = Counter(split.calls.step[time.rows].tolist())
        for step, start, row in zip(time.steps, time.step_starts, time.step_figures, strict=True):
            by_step[step].append(row)
            starts[step] = min(starts[step], float(start))
            rank_steps.append(RankStepResult(step=step, rank=rank, collectives=counts[step], **row))

    step_of = split.step[split.collective[blame.call]]
    late = {
        int(step_of[rows[0]]): int(sum_by(blame.cause[rows], blame.wait[rows]).argmax())
        for rows in split_by(np.arange(len(step_of)), step_of)
    }
    steps = [
        StepResult(
            step=step, start_us=round(starts[step], 3), late_rank=late.get(step), **mean_times(rows)
        )
        for step, rows in sorted(by_step.items())
    ]
    return steps, sorted(rank_steps, key=lambda each: (each.step, each.rank))
