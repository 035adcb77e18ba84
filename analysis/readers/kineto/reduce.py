"""Read one trace and reduce it to a RankSummary."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from contextlib import closing
from functools import partial
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from ....common.errors import InputError
from ...intervals import Floats, Intervals, intersect, join, no_intervals
from ...summary import (
    LEAST_TELLING_KERNELS,
    Call,
    Device,
    NamedSpan,
    RankSummary,
    SpanKind,
    StepSpan,
)
from ..source import CUT_OFF
from .events import BAD_TIMES, Events, decode_events
from .gloo import gloo_collectives
from .host import after_closure, operator_time, phase_times, read_steps
from .job import JobInfo
from .kernels import kernel_collectives, lacks_launches
from .merged import RankSorter, decode_whole, names_ranks
from .names import Role, skim_choice
from .skim import Skimmer
from .stream import LOST_EVENTS, TraceStream

_KEPT_ONE_BY_ONE = (Role.STEP, Role.COLLECTIVE_KERNEL, Role.CALL, Role.NCCL, Role.GLOO)
_KNOWN_BACKEND = re.compile("gloo|mpi|ucc|nccl|fake|undefined")
_SPAN_KINDS: dict[Role, SpanKind] = {Role.KERNEL: "compute", Role.MEMORY: "memory"}


def summarize(path: str) -> list[RankSummary]:
    events, keys, partial_view = _read(path, everything=False)
    if events is None:
        return _summarize_merged(path)
    # The first pass drops what a GPU trace in Kineto's order doesn't need. Others are read again.
    if partial_view and (not _has_kernels(events) or lacks_launches(events)):
        del events
        events, keys, _ = _read(path, everything=True)
        if events is None:
            return _summarize_merged(path)
    if not events.count:
        cause = "is cut off before its first event" if events.notes[CUT_OFF] else "has no events"
        raise InputError(f"{path}: the trace {cause}")
    return [_summary_of(path, events, keys)]


def _read(path: str, *, everything: bool) -> tuple[Events | None, dict[str, Any], bool]:
    """Return the events, the other keys, and whether operators or launches may be left out.

    There are no events if the file merges several ranks.
    """
    events = Events()
    with closing(TraceStream(path)) as stream:
        everything = everything or stream.keys.get("deviceProperties") == []
        skimmer = Skimmer(partial(skim_choice, everything=everything))
        for block, text in stream.blocks(decode_events, skimmer):
            if events.reference_us is None and names_ranks(text):
                return None, {}, False
            events.add(block, text)
    events.notes += stream.notes
    return events, stream.keys, skimmer.dropped_any and not everything


def _summarize_merged(path: str) -> list[RankSummary]:
    ranks: dict[int, Events] = defaultdict(Events)
    sorter = RankSorter()
    with closing(TraceStream(path)) as stream:
        for _, block in stream.blocks(decode_events):
            for rank, own in sorter.split(decode_whole(block)):
                text = msgspec.json.encode(own)
                ranks[rank].add(decode_events(text), text)
    for events in ranks.values():
        events.notes += stream.notes
    return [replace(_summary_of(path, ranks[n], stream.keys), rank=n) for n in sorted(ranks)]


def _has_kernels(events: Events) -> bool:
    return Role.KERNEL in events.longest or events.has(Role.COLLECTIVE_KERNEL)


def _summary_of(path: str, events: Events, keys: dict[str, Any]) -> RankSummary:
    job = JobInfo(keys, path)
    device = _device(events, job)
    source, compute = _compute(events, device)
    unfamiliar = events.unfamiliar_kernels()
    rare = [name for name, times in unfamiliar.items() if len(times) < LEAST_TELLING_KERNELS]
    familiar = join(
        compute, *map(unfamiliar.pop, list(unfamiliar) if job.world_size == 1 else rare)
    )
    in_question = join(no_intervals(), *unfamiliar.values())
    compute, beside = join(familiar, in_question), intersect(familiar, in_question)
    del familiar, in_question
    memory = events.stretches[Role.MEMORY].merged()
    phases = phase_times(events)
    spans = _spans(events, with_operators=source != "kernels")

    edges = [span.start for span in spans[:1]] + [span.end for span in spans]
    for intervals in (compute, memory, *phases.values()):
        edges += intervals.ravel()[[0, -1]].tolist() if len(intervals) else []
    for rows in map(events.rows, _KEPT_ONE_BY_ONE):
        edges += [float(rows["start"][0]), float(rows["end"].max())] if len(rows) else []
    origin = int(min(edges, default=0) // 1000) * 1000
    file_origin_ns = origin + (events.reference_us or 0) * 1000

    def micros(times: Floats) -> Floats:
        return (times - origin) / 1000

    steps, left_out, leftover = read_steps(events, micros)
    collectives = kernel_collectives(events, job, micros) + gloo_collectives(events, job, micros)
    unrecognised = _unrecognised(events, job, collectives, device)
    collectives = _in_issue_order(collectives, steps, leftover)
    for span in spans:
        span.start, span.end = (span.start - origin) / 1000, (span.end - origin) / 1000
    compute = micros(compute)
    if job.metadata and steps and source != "kernels":
        # Our profiler stays alive after its last step, for calls that are still open. One that
        # the job left open for steps on end says nothing about the time that it needed.
        late = steps[-1].end + max(step.end - step.start for step in steps)
        collectives = [each for each in collectives if each.end <= late]
        compute = compute[compute[:, 0] < leftover]
    return RankSummary(
        path=path,
        rank=job.rank,
        world_size=job.world_size,
        host=job.host,
        backend=job.backend,
        origin_ns=file_origin_ns + _base_time(keys, file_origin_ns),
        file_origin_us=file_origin_ns / 1000,
        duration=(max(edges, default=origin) - origin) / 1000,
        groups=job.groups,
        group_descriptions=job.descriptions,
        steps=steps,
        collectives=collectives,
        unrecognised=unrecognised,
        compute=compute,
        compute_source=source,
        device=device,
        unfamiliar_kernels={name: micros(times) for name, times in unfamiliar.items()},
        compute_beside_those=micros(beside),
        phases={name: micros(intervals) for name, intervals in phases.items()},
        left_out=left_out,
        spans=spans,
        metadata=job.metadata,
        warnings=_warnings(events.notes),
    )


def _base_time(keys: dict[str, Any], origin_ns: int) -> int:
    """What the file's times count from. Beside absolute times, a base is not added twice."""
    base = keys.get("baseTimeNanoseconds")
    usable = isinstance(base, int | float) and 0 < base < 4e18 and abs(origin_ns) < 1e18
    return int(base or 0) if usable else 0


def _device(events: Events, job: JobInfo) -> Device:
    if _has_kernels(events):
        return "gpu"
    if events.foreign or not _KNOWN_BACKEND.search(job.backend or "undefined"):
        return "unknown"
    # Then the operators only queue work for a GPU, of which this trace shows nothing.
    return "gpu" if events.has(Role.NCCL) or events.has(Role.LAUNCH) else "cpu"


def _compute(
    events: Events, device: Device
) -> tuple[Literal["kernels", "operators"] | None, Intervals]:
    # A file with collectives alone, and not even their launches, has been filtered.
    if Role.KERNEL in events.longest or (_has_kernels(events) and events.has(Role.LAUNCH)):
        return "kernels", events.stretches[Role.KERNEL].merged()
    if not events.operators or device != "cpu":
        return None, no_intervals()
    if any(thread.was_packed for thread in events.operators.values()):
        events.notes["has too many operators to keep apart, so their overlap is approximate"] = 1
    return "operators", operator_time(events)


def _spans(events: Events, *, with_operators: bool) -> list[NamedSpan]:
    """The longest events, with their times still in nanoseconds."""
    spans: list[NamedSpan] = []
    for role, longest in events.longest.items():
        if role is Role.OPERATOR and not with_operators:
            continue
        names, starts, ends = longest.events()
        if role is Role.OPTIMIZER:
            starts = after_closure(events, starts, ends)
        kind = _SPAN_KINDS.get(role, "host")
        spans += map(partial(NamedSpan, kind), names, starts.tolist(), ends.tolist())
    return sorted(spans, key=lambda span: (span.start, -span.end, span.name, span.kind))


def _in_issue_order(collectives: list[Call], steps: list[StepSpan], leftover: float) -> list[Call]:
    """Sort by issue and give each its step. One whose issue is missing keeps its place in line."""
    collectives.sort(key=lambda collective: collective.start)
    first_issued: dict[str, float] = {}
    next_issue: dict[str, float] = {}
    when = []
    for collective in reversed(collectives):
        if (time := collective.issued) is None:
            time = min(collective.start, next_issue.get(collective.lane, collective.start))
        else:
            next_issue[collective.lane], first_issued[collective.lane] = time, collective.start
        when.append(time)
    when.reverse()

    starts = [step.start for step in steps]
    for collective, time in zip(collectives, when, strict=True):
        from_before = collective.start < first_issued.get(collective.lane, -1.0)
        index = bisect_right(starts, time)
        if index and not from_before and time <= steps[index - 1].end:
            collective.step = steps[index - 1].number
    order = sorted(range(len(when)), key=when.__getitem__)
    return [collectives[index] for index in order if when[index] < leftover]


def _unrecognised(
    events: Events, job: JobInfo, collectives: list[Call], device: Device
) -> str | None:
    if device == "unknown":
        sign = ", ".join(sorted(events.foreign)[:3]) or job.backend
        return f"the job ran on a device whose work stepwatch cannot read ({sign})"
    if job.world_size == 1:  # In a job of one rank, NCCL launches no kernels.
        return None
    backends = {collective.backend for collective in collectives}
    calls = Counter(events.marks[mark].name for mark in events.rows(Role.CALL)["mark"].tolist())
    symmetric = sum(count for name, count in calls.items() if name.startswith("symm_mem::"))
    if (nccl := len(events.rows(Role.NCCL))) and "nccl" not in backends:
        if _has_kernels(events):
            return f"the kernels of its {nccl} NCCL calls were not recognised"
        return f"its {nccl} NCCL calls cannot be timed, as no GPU activity was recorded"
    if symmetric and "symm_mem" not in backends:
        return f"the kernels of its {symmetric} symmetric memory calls were not recognised"
    if collectives:
        return None
    if calls:
        return f"the work behind its {calls.total()} collective calls was not recognised"
    if job.world_size or len(events.rows(Role.PARAMETERS)):
        return "no collectives were recognised, though the trace is from a distributed job"
    return None


def _warnings(notes: Counter[str]) -> list[str]:
    counted = (LOST_EVENTS, BAD_TIMES)
    return [f"{note} ({notes[note]})" if note in counted else note for note in sorted(+notes)]
