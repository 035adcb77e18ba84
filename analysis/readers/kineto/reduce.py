"""Read one trace and reduce it to a RankSummary."""

import re
from collections import Counter, defaultdict
from contextlib import closing
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec.structs import replace

from ....common.errors import InputError
from ...arrays import split_by
from ...call_table import UNKNOWN, CallTable
from ...intervals import Floats, Intervals, intersect, join, no_intervals
from ...summary import (
    LEAST_TELLING_KERNELS,
    Device,
    NamedSpan,
    RankSummary,
    SpanKind,
    StepSpan,
)
from .. import source
from .events import BAD_TIMES, Events, TraceEvent, decode_events
from .gloo import gloo_collectives
from .host import after_closure, operator_time, phase_times, read_steps
from .job import JobInfo
from .kernels import kernel_collectives, lacks_launches
from .merged import RankSorter, decode_whole, names_ranks
from .names import Role, skim_choice
from .skim import Skimmer
from .stream import LOST_EVENTS, TraceStream

_KEPT_ONE_BY_ONE = (Role.STEP, Role.COLLECTIVE_KERNEL, Role.CALL, Role.NCCL, Role.GLOO)
_CHUNKS_IN_A_BATCH = 2  # With fewer events at a time, numpy's calls cost more than its work.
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
        cause = (
            "is cut off before its first event" if events.notes[source.CUT_OFF] else "has no events"
        )
        raise InputError(f"{path}: the trace {cause}")
    return [_summary_of(path, events, keys)]


def _read(path: str, *, everything: bool) -> tuple[Events | None, dict[str, Any], bool]:
    """Return the events, the other keys, and whether operators or launches may be left out.

    There are no events if the file merges several ranks.
    """
    events, batch, texts = Events(), list[TraceEvent](), list[bytes]()
    batch_bytes = _CHUNKS_IN_A_BATCH * source.CHUNK_BYTES
    with closing(TraceStream(path)) as stream:
        everything = everything or stream.keys.get("deviceProperties") == []
        skimmer = Skimmer(partial(skim_choice, everything=everything))
        for block, text in stream.blocks(decode_events, skimmer):
            if events.reference_us is None and names_ranks(text):
                return None, {}, False
            batch += block
            texts.append(text)
            if sum(map(len, texts)) >= batch_bytes or events.reference_us is None:
                events.add(batch, texts)
                batch, texts = [], []
    events.add(batch, texts)
    events.notes += stream.notes
    return events, stream.keys, skimmer.dropped_any and not everything


def _summarize_merged(path: str) -> list[RankSummary]:
    ranks: dict[int, Events] = defaultdict(Events)
    sorter = RankSorter()
    with closing(TraceStream(path)) as stream:
        for _, block in stream.blocks(decode_events):
            for rank, own in sorter.split(decode_whole(block)):
                text = msgspec.json.encode(own)
                ranks[rank].add(decode_events(text), [text])
    for events in ranks.values():
        events.notes += stream.notes
    return [replace(_summary_of(path, ranks[n], stream.keys), rank=n) for n in sorted(ranks)]


def _has_kernels(events: Events) -> bool:
    return Role.KERNEL in events.longest or events.has(Role.COLLECTIVE_KERNEL)


def _summary_of(path: str, events: Events, keys: dict[str, Any]) -> RankSummary:
    job = JobInfo(keys, path)
    device = _device(events, job)
    computed_by, compute = _compute(events, device)
    compute, unfamiliar, beside = _with_unfamiliar_kernels(compute, events, job)
    memory = events.stretches[Role.MEMORY].merged()
    phases = phase_times(events)
    spans = _spans(events, with_operators=computed_by != "kernels")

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
    collectives = CallTable.joined(
        find(events, job, micros) for find in (kernel_collectives, gloo_collectives)
    )
    unrecognised = _unrecognised(events, job, collectives, device)
    collectives = _in_issue_order(collectives, steps, leftover)
    for span in spans:
        span.start, span.end = (span.start - origin) / 1000, (span.end - origin) / 1000
    compute = micros(compute)
    if job.metadata and steps and computed_by != "kernels":
        # Our profiler stays alive after its last step, for calls that are still open. One that
        # the job left open for steps on end says nothing about the time that it needed.
        late = steps[-1].end + max(step.end - step.start for step in steps)
        collectives = collectives.take(np.flatnonzero(collectives.rows["end"] <= late))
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
        compute_source=computed_by,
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


def _with_unfamiliar_kernels(
    compute: Intervals, events: Events, job: JobInfo
) -> tuple[Intervals, dict[str, Intervals], Intervals]:
    """All compute, the kernels in it that may yet prove collectives, and what runs beside those."""
    if not (kernels := events.unfamiliar_kernels()):
        return compute, {}, no_intervals()
    rare = [name for name, times in kernels.items() if len(times) < LEAST_TELLING_KERNELS]
    certain = join(compute, *map(kernels.pop, list(kernels) if job.world_size == 1 else rare))
    in_question = join(no_intervals(), *kernels.values())
    return join(certain, in_question), kernels, intersect(certain, in_question)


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


def _in_issue_order(calls: CallTable, steps: list[StepSpan], leftover: float) -> CallTable:
    """Sort by issue and give each its step. One whose issue is missing keeps its place in line."""
    start, when = calls.rows["start"], calls.rows["issued"].copy()
    by_start, from_before = np.argsort(start, kind="stable"), np.zeros(len(calls), bool)
    for lane in split_by(by_start, calls.codes(lambda call: call.lane)[0]):
        missing = np.isnan(when[lane])
        known, following = lane[~missing], np.cumsum(~missing)[missing]
        lane = lane[missing]
        when[lane] = np.minimum(start[lane], np.append(when[known], np.inf)[following])
        from_before[lane] = start[lane] < (start[known[0]] if len(known) else -1.0)

    place = np.searchsorted([step.start for step in steps], when, "right")
    inside = ~from_before & (when <= np.array([-np.inf, *(step.end for step in steps)])[place])
    calls.rows["step"] = np.array([UNKNOWN, *(step.number for step in steps)])[place * inside]
    order = by_start[np.argsort(when[by_start], kind="stable")]
    return calls.take(order[when[order] < leftover])


def _unrecognised(
    events: Events, job: JobInfo, collectives: CallTable, device: Device
) -> str | None:
    if device == "unknown":
        sign = ", ".join(sorted(events.foreign)[:3]) or job.backend
        return f"the job ran on a device whose work stepwatch cannot read ({sign})"
    if job.world_size == 1:  # In a job of one rank, NCCL launches no kernels.
        return None
    backends = {collective.backend for collective in collectives.kinds}
    calls = events.rows(Role.CALL)
    symmetric = events.column(calls, lambda mark: mark.name.startswith("symm_mem::"), bool).sum()
    if (nccl := len(events.rows(Role.NCCL))) and "nccl" not in backends:
        if _has_kernels(events):
            return f"the kernels of its {nccl} NCCL calls were not recognised"
        return f"its {nccl} NCCL calls cannot be timed, as no GPU activity was recorded"
    if symmetric and "symm_mem" not in backends:
        return f"the kernels of its {symmetric} symmetric memory calls were not recognised"
    if collectives:
        return None
    if len(calls):
        return f"the work behind its {len(calls)} collective calls was not recognised"
    if job.world_size or events.has(Role.PARAMETERS):
        return "no collectives were recognised, though the trace is from a distributed job"
    return None


def _warnings(notes: Counter[str]) -> list[str]:
    counted = (LOST_EVENTS, BAD_TIMES)
    return [f"{note} ({notes[note]})" if note in counted else note for note in sorted(+notes)]
