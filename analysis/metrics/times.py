"""Where each rank's time went, over the window and in each step."""

from typing import Any

import numpy as np

from ..intervals import Floats, Intervals, covered, intersect, join, subtract, union
from ..summary import RankSummary, extents
from .split import Split

Fields = dict[str, Any]  # The fields of formats.analysis.Times.


class RankTime:
    """One rank's time as sets, on the common clock."""

    def __init__(self, summary: RankSummary, shift: float, split: Split) -> None:
        calls = split.calls
        self.summary, self.shift, self.rank = summary, shift, summary.rank or 0
        self.rows = rows = calls.of_rank[self.rank]
        self.matched = matched = rows[split.matched[rows]]
        self.compute: Intervals = summary.compute + shift
        self.comm = union(calls.start[rows], calls.end[rows])
        self.transfer = union(calls.start[matched] + split.wait[matched], calls.end[matched])
        # While one collective moves data, waiting in another costs nothing more.
        self.wait = subtract(union(calls.start[matched], calls.end[matched]), self.transfer)
        self.busy_in_comm = intersect(self.comm, self.compute)
        self.exposed_wait = subtract(self.wait, self.busy_in_comm)

        by_number = {step.number: step for step in summary.steps}
        steps = sorted(by_number.values(), key=lambda step: step.start)
        self.steps = [step.number for step in steps]
        # A device runs behind its host: a step lasts until its last collective has ended.
        last_end = dict.fromkeys(self.steps, -np.inf)
        by_end = rows[np.argsort(calls.end[rows])]
        last_end.update(zip(calls.step[by_end].tolist(), calls.end[by_end].tolist(), strict=True))
        ends = [max(step.end + shift, last_end[step.number]) for step in steps]
        self.step_ends: Floats = np.maximum.accumulate(np.array(ends, dtype=np.float64))
        self.step_starts: Floats = np.array([step.start + shift for step in steps], np.float64)
        self.step_starts[1:] = np.maximum(self.step_starts[1:], self.step_ends[:-1])

        edges = [self.step_starts[:1], self.step_ends[-1:]]
        edges += [each[[0, -1]].ravel() for each in (self.comm, self.compute) if len(each)]
        known = np.concatenate(edges).tolist() or [shift, shift + summary.duration]
        self.start, self.end = float(min(known)), float(max(known))
        self.figures, *self.step_figures = self._figures()

    def phase(self, name: str) -> Intervals:
        return self.summary.phases[name] + self.shift

    def traced(self) -> Intervals:
        """All the time of which the trace says what filled it."""
        phases = map(self.phase, self.summary.phases)
        return join(self.comm, self.compute, extents(self.summary.spans) + self.shift, *phases)

    def _figures(self) -> list[Fields]:
        """The whole window's times, and then each step's."""
        starts, ends = np.append(self.start, self.step_starts), np.append(self.end, self.step_ends)

        def inside(intervals: Intervals) -> Floats:
            return covered(intervals, starts, ends)

        comm, compute, overlap = inside(self.comm), inside(self.compute), inside(self.busy_in_comm)
        columns = {
            "duration_us": ends - starts,
            "comm_us": comm,
            "exposed_us": comm - overlap,
            "compute_us": compute,
            "overlap_us": overlap,
            "idle_us": ends - starts - compute - comm + overlap,
            "transfer_us": inside(self.transfer),
            "wait_us": inside(self.wait),
            "exposed_transfer_us": inside(subtract(self.transfer, self.busy_in_comm)),
            "exposed_wait_us": inside(self.exposed_wait),
        }
        unknown = [] if self.summary.compute_source else ["compute_us", "overlap_us", "idle_us"]
        if not len(self.matched):
            unknown += ["transfer_us", "wait_us", "exposed_transfer_us", "exposed_wait_us"]
        table = np.maximum(np.array(list(columns.values())), 0).round(3).T.tolist()
        rows = (dict(zip(columns, row, strict=True)) | dict.fromkeys(unknown) for row in table)
        return list(map(_with_share, rows))


def mean_times(rows: list[Fields]) -> Fields:
    """The mean of each field over the rows that know it."""
    means: Fields = {}
    for name in rows[0]:
        known = [row[name] for row in rows if row[name] is not None]
        means[name] = round(sum(known) / len(known), 3) if known else None
    return _with_share(means)


def _with_share(fields: Fields) -> Fields:
    comm, overlap = fields["comm_us"], fields["overlap_us"]
    fields["overlap_pct"] = round(100 * overlap / comm, 3) if comm and overlap is not None else None
    return fields
