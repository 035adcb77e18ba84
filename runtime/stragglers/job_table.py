"""On rank 0: every rank's own work in the last steps, and what else the ranks have told."""

import sys
from bisect import bisect_right

import numpy as np

from ...analysis.diagnosis.slow_ranks import Rows, lower_median
from .layout import Equals, PipelineRole, find_equals
from .step_log import DETAILED_STEPS, Digest, Interval, RankFacts
from .step_table import COLUMNS, Table

_STEPS_KEPT = 40, 192
_MOST_VALUES_KEPT = 400_000
_STEPS_IN_A_DIGEST = 32, 128
_MOST_VALUES_IN_DIGESTS = 64_000
_NO_ROLE = PipelineRole()


def steps_in_a_digest(world_size: int) -> int:
    """Of more steps than this, a digest holds the last, which then stand for all."""
    return _within(_MOST_VALUES_IN_DIGESTS // world_size, *_STEPS_IN_A_DIGEST)


def _within(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)


class JobTable:
    """A row for each rank, and a column for each step that no profiler disturbed."""

    def __init__(self, world_size: int) -> None:
        self.hosts = [""] * world_size
        self.amounts = np.full(world_size, np.nan)
        self.unit = ""
        self.details: Table = np.full((world_size, len(DETAILED_STEPS), COLUMNS), np.nan, "f2")
        self.sees_waiting = True
        self.layout: list[Equals] = []
        self.equals: list[Rows] = []
        self.work: Table = np.empty((world_size, 0), np.float32)
        self.paused: Table = np.empty((world_size, 0), np.float16)
        self.step_seconds: Table = np.empty(0)
        self.stands_for: Table = np.empty(0)
        """How many batches each column stands for."""
        self.count = 0
        """Of all columns so far."""
        self._kept = _within(_MOST_VALUES_KEPT // world_size, *_STEPS_KEPT)
        self._is_known = np.zeros(world_size, bool)
        self._roles: dict[int, PipelineRole] = {}  # Of the ranks that are stages of a pipeline.
        self._is_layout_old = False
        self._heard: list[int] = []
        self._steps, self._details, self._blind = bytearray(), bytearray(), 0

    def hear(self, rank: int, facts: RankFacts, digest: Digest) -> None:
        self._heard.append(rank)
        self._steps += digest.steps
        self._details += digest.details
        self._blind += not facts.sees_waiting
        if facts.amount:
            self.amounts[rank], self.unit = facts.amount
        if not self._is_known[rank]:
            self._is_known[rank] = self._is_layout_old = True
            self.hosts[rank] = sys.intern(facts.host)
            if facts.role != _NO_ROLE:
                self._roles[rank] = facts.role

    def take_in(self, interval: Interval, batches: float) -> tuple[int, float]:
        """Add the digests heard. Return the new columns' number, and their seconds of data."""
        heard, shape = self._heard, (len(self._heard), len(interval.step_seconds), 3)
        told = np.frombuffer(self._steps, np.float16).reshape(shape)
        self.details[:] = np.nan
        self.details[heard] = np.frombuffer(self._details, "f2").reshape(len(heard), -1, COLUMNS)
        self.sees_waiting = not self._blind
        self._heard, self._steps, self._details, self._blind = [], bytearray(), bytearray(), 0
        is_clean = ~np.isnan(told[:, :, 0]).any(axis=0)
        if not (new := int(is_clean.sum())):
            return 0, 0.0
        work, paused, data = (told[:, is_clean, at] for at in range(3))
        del told  # With many ranks these are megabytes each, hence also the half precision.
        usual_data = lower_median(data).astype(float)
        if not self.sees_waiting:
            # All steps then look equally long, and only a longer wait for data is a rank's own.
            work = np.maximum(work, data - lower_median(data - work))
        if self._is_layout_old:
            self._lay_out()
        self.work = self._with(self.work, self._of_all_ranks(work, heard))
        self.paused = self._with(self.paused, self._of_all_ranks(paused, heard, fill=False))
        self.step_seconds = self._with(self.step_seconds, interval.step_seconds[is_clean])
        self.stands_for = self._with(self.stands_for, np.full(new, batches / new))
        self.count += new
        return new, float(usual_data.mean()) * batches

    def join(self, first: int, second: int) -> None:
        """Make equals of two places in the layout."""
        one, other = self.layout[first], self.layout[second]
        self.layout[first] = Equals(one.stages + other.stages, sorted(one.ranks + other.ranks))
        del self.layout[second]
        self.equals = [np.array(each.ranks) for each in self.layout]

    def typical(self, rank: int, steps: int) -> tuple[Table, Table, tuple[float, float]]:
        """Its row and its equals' in the last steps, at most this many, and their amounts."""
        length = max(bisect_right(DETAILED_STEPS, steps) - 1, 0)
        rows = next(rows for rows in self.equals if rank in rows)
        rows = rows[rows != rank]
        rows = rows[:: len(rows) // 256 + 1]
        others = self.details[rows[~np.isnan(self.details[rows, 0, 0])], length].astype(np.float32)
        own = self.details[rank, length].astype(np.float32)
        amounts = float(self.amounts[rank]), float(lower_median(self.amounts[rows]))
        return own, lower_median(others) if len(others) else own, amounts

    def _lay_out(self) -> None:
        """What is kept of a rank that has only now been heard is made up, so all begin anew."""
        known = np.flatnonzero(self._is_known).tolist()
        self.layout = find_equals({rank: self._roles.get(rank, _NO_ROLE) for rank in known})
        self._is_layout_old = False
        self.equals = [np.array(each.ranks) for each in self.layout]
        self.work, self.paused = self.work[:, :0], self.paused[:, :0]
        self.step_seconds, self.stands_for = self.step_seconds[:0], self.stands_for[:0]

    def _of_all_ranks(self, values: Table, heard: list[int], fill: bool = True) -> Table:
        """A rank that has not answered is taken to be like its equals."""
        whole = np.zeros((len(self.hosts), values.shape[1]), values.dtype)
        whole[heard] = values
        if fill and len(heard) < self._is_known.sum():
            for rows in self.equals:
                is_heard = np.isin(rows, heard)
                like = whole[rows[is_heard]] if is_heard.any() else values
                whole[rows[~is_heard]] = lower_median(like)
        return whole

    def _with(self, kept: Table, new: Table) -> Table:
        old = kept[..., max(kept.shape[-1] + new.shape[-1] - self._kept, 0) :]
        parts = old, new[..., -self._kept :]
        return np.concatenate(parts, axis=-1, dtype=kept.dtype, casting="same_kind")
