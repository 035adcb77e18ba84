"""The view for a pipe or a file: plain lines, each printed once."""

from collections.abc import Iterator

from ...common.formatting import duration, printable
from ...formats.stored import RankPace
from ...runtime.progress.text import progress_line
from ..load.job_health import notable_ranks
from .follower import Sight
from .wording import health, rank_phase, shows_ranks

_MOST_RANKS = 8


def print_lines(sights: Iterator[Sight]) -> Sight:
    """Return the last sight."""
    before = None
    for sight in sights:
        for line in news(sight, before):
            print(printable(line), flush=True)
        before = sight
    assert before is not None
    return before


def news(sight: Sight, before: Sight | None) -> Iterator[str]:
    """Progress whenever it moves; the ranks and the job's health when something happens."""
    if before is None or before.progress.run_id != sight.progress.run_id:
        before = None
        yield f"run {sight.progress.run_id} in {sight.location}"
    if before is None or before.progress.step != sight.progress.step:
        yield progress_line(sight.progress)
    alerts = [alert for alert in sight.alerts if before is None or alert not in before.alerts]
    yield from (alert.message for alert in alerts)
    changed = before is None or before.condition != sight.condition
    if (changed or alerts) and shows_ranks(sight):
        yield from map(_rank_line, notable_ranks(sight.ranks, _MOST_RANKS))
        if len(sight.ranks) > _MOST_RANKS:
            yield f"  and {len(sight.ranks) - _MOST_RANKS:,} more ranks"
    if changed:
        yield health(sight)


def _rank_line(rank: RankPace) -> str:
    parts = [rank_phase(rank), f"step {rank.train_step}"]
    if rank.step_seconds is not None:
        parts.append(f"{duration(rank.step_seconds)}/step")
    if rank.own_seconds is not None:
        parts.append(f"own work {duration(rank.own_seconds)}")
    return f"  rank {rank.rank}{f' on {rank.host}' if rank.host else ''}: {' | '.join(parts)}"
