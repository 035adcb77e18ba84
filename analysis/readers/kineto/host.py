"""Where the host's time went: its steps, its phases, and its computing if there is no GPU."""

import numpy as np

from ...intervals import Floats, Intervals, join, no_intervals, subtract, union
from ...summary import StepSpan
from .events import Events
from .kernels import ToMicroseconds
from .names import LEFT_OUT, PHASES, STEP_NAME, Role

_ON_CALLING_THREAD = ("gloo:send", "gloo:recv")


def operator_time(events: Events) -> Intervals:
    """Time in operators, apart from gloo's own copying and from waiting for collectives."""
    calls, gloo = events.rows(Role.CALL), events.rows(Role.GLOO)
    queued = events.column(gloo, lambda mark: not mark.name.startswith(_ON_CALLING_THREAD), bool)
    workers = set(gloo["thread"][queued].tolist()) - set(calls["thread"].tolist())
    threads = events.operators.keys() - workers
    busy = join(no_intervals(), *(events.operators.pop(thread).merged() for thread in threads))
    waits = join(union(calls["start"], calls["end"]), events.stretches[Role.BLOCKED].merged())
    return subtract(busy, waits)


def phase_times(events: Events) -> dict[str, Intervals]:
    phases, taken = {}, no_intervals()
    for role, name in PHASES.items():
        own = events.stretches[role].merged()
        if role is Role.OPTIMIZER:
            own = union(after_closure(events, own[:, 0], own[:, 1]), own[:, 1])
        if len(own := subtract(own, taken)):
            phases[name], taken = own, join(taken, own)
    return phases


def after_closure(events: Events, starts: Floats, ends: Floats) -> Floats:
    """When each optimizer step began its own work.

    Lightning runs forward and backward inside Optimizer.step, and on gloo the backward pass
    returns only once the collectives that it queued have ended.
    """
    backward = np.append(-np.inf, events.stretches[Role.BACKWARD].merged()[:, 1])
    last_backward = backward[backward.searchsorted(ends, "right") - 1]
    waited = np.append(-np.inf, np.sort(events.rows(Role.GLOO)["end"]))
    last_wait = waited[waited.searchsorted(ends, "right") - 1]
    return np.where(last_backward > starts, np.maximum(last_backward, last_wait), starts)


def read_steps(events: Events, micros: ToMicroseconds) -> tuple[list[StepSpan], Intervals, float]:
    """The steps, what our profiler left out, and the start of what it recorded after them."""
    steps: dict[int, StepSpan] = {}
    gaps, leftover = [], float("inf")
    rows = events.rows(Role.STEP)
    times = (micros(rows[column]).tolist() for column in ("start", "end"))
    for mark, start, end in zip(rows["mark"].tolist(), *times, strict=True):
        if match := STEP_NAME.match(events.marks[mark].name):
            step = steps.setdefault(int(match[1]), StepSpan(int(match[1]), start, end))
            step.end = max(step.end, end)
        elif events.marks[mark].name == LEFT_OUT:
            gaps.append((start, end))
        else:
            leftover = min(leftover, start)
    return list(steps.values()), join(np.array(gaps).reshape(-1, 2)), leftover
