"""Stalls and ranks for the page, with equal ranks on one row so that 1,024 stay readable."""

import re
from typing import Any, NamedTuple

from ...formats.stall_report import TRAINING_THREAD, Frame, RankState, Stack, StallReport
from ...formats.stored import RankPace
from ..load.job_health import notable_ranks
from ..load.run_record import MOST_STALL_REPORTS
from .episodes import Episode

_MOST_ROWS = 12
_MOST_STACKS = 8
_MOST_FRAMES = 60
_CAUSES = {
    "hang": "a rank hung",
    "device": "a device stopped",
    "frozen": "a rank stopped answering",
    "left": "a rank left the loop",
    "mismatch": "the ranks' collectives differ",
    "late": "a rank was late",
    "link": "a link failed, and no rank is at fault",
    "collective": "a collective never ended, and no rank is at fault",
    "unknown": "no culprit was found",
}
_LIBRARY = re.compile(r"[/\\](?:site|dist)-packages[/\\]|[/\\]lib[/\\]python\d|^<frozen")


class Row(NamedTuple):
    ranks: list[int]
    state: RankState
    is_culprit: bool


class Frames(NamedTuple):
    """Neighbouring frames. Those of libraries are folded, so the user's own lines stand out."""

    frames: list[Frame]
    is_folded: bool
    is_library: bool


class StackView:
    def __init__(self, stack: Stack, report: StallReport) -> None:
        frames = stack.frames[-_MOST_FRAMES:]
        self.stack = stack
        self.left_out = len(stack.frames) - len(frames)
        self.parts: list[Frames] = []
        for place, frame in enumerate(frames):
            is_library = bool(_LIBRARY.search(frame.file))
            kind = (is_library and place < len(frames) - 2, is_library)
            if not self.parts or self.parts[-1][1:] != kind:
                self.parts.append(Frames([], *kind))
            self.parts[-1].frames.append(frame)
        blamed = stack.thread == TRAINING_THREAD and bool({*report.culprits} & {*stack.ranks})
        self.is_open = stack is report.stacks[0] or (blamed and len(report.culprits) <= 2)


class StallView:
    def __init__(self, episode: Episode, is_open: bool) -> None:
        self.episode, self.is_open = episode, is_open
        report = episode.report
        self.cause = _CAUSES.get(report.cause, "") if report else ""
        rows = _rows(report) if report else []
        self.rows = rows[:_MOST_ROWS]
        self.stacks = [StackView(s, report) for s in report.stacks[:_MOST_STACKS]] if report else []
        self.is_cut = len(rows) > _MOST_ROWS or bool(report and report.stacks[_MOST_STACKS:])


def stall_views(episodes: list[Episode], named: list[Episode]) -> list[StallView]:
    """The stalls that findings name, of which the first is open, and then the newest."""
    chosen = {episode.anchor: episode for episode in (*named, *reversed(episodes))}
    shown = list(chosen.values())[:MOST_STALL_REPORTS]
    return [StallView(episode, is_open=episode is shown[0]) for episode in shown]


def rank_rows(ranks: list[RankPace]) -> dict[str, Any] | None:
    if len(ranks) < 2 or all(rank.own_seconds is None for rank in ranks):
        return None
    most_work = max(rank.own_seconds or 0 for rank in ranks) or 1
    return {"shown": notable_ranks(ranks, 8), "total": len(ranks), "most_work": most_work}


def _rows(report: StallReport) -> list[Row]:
    rows: dict[object, Row] = {}
    culprits = set(report.culprits)
    for state in report.ranks:
        blamed = state.rank in culprits
        where = (state.phase, state.train_step, state.line, state.collective, state.worker)
        key = (blamed, state.activity, state.note, state.offence, *where)
        rows.setdefault(key, Row([], state, blamed)).ranks.append(state.rank)
    return sorted(rows.values(), key=lambda row: (not row.is_culprit, -len(row.ranks)))
