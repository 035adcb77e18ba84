"""What the screen and the plain lines both say."""

from ...common.formatting import duration
from ...formats.stored import RankPace
from ..load.job_health import QUIET_SECONDS
from .follower import Sight


def health(sight: Sight) -> str:
    """The job's condition in capitals, and how we know."""
    quiet = f"no heartbeat for {duration(sight.quiet_seconds)}"
    elapsed = duration(sight.progress.elapsed_seconds)
    process = f"process {sight.start.pid} on {sight.start.host}" if sight.start else "its process"
    idle = sight.idle_seconds or 0
    waiting = f"; no step for {duration(idle)}, in {sight.progress.phase}"
    pause = waiting if idle > QUIET_SECONDS or (idle and sight.condition == "stalled") else ""
    return {
        "running": f"RUNNING: the job is alive{pause}",
        "stalled": f"STALLED: the job is alive, and stuck{pause}",
        "finished": f"FINISHED after {elapsed}",
        "failed": f"FAILED after {elapsed}",
        "frozen": f"FROZEN: {quiet}, but {process} exists: it is stopped, or a call holds the GIL",
        "silent": f"SILENT: {quiet}: the job is dead, frozen or cut off from its folder",
        "dead": f"DEAD: {quiet}, and {process} is gone"
        if sight.is_gone
        else f"DEAD, as far as its folder shows: {quiet}",
    }[sight.condition]


def rank_phase(rank: RankPace) -> str:
    seconds = rank.phase_seconds or 0
    phase = (rank.phase or "unknown") + (f" for {duration(seconds)}" if seconds >= 1 else "")
    unheard = rank.heard_seconds or 0
    return phase + (f", not heard for {duration(unheard)}" if unheard > QUIET_SECONDS else "")


def shows_ranks(sight: Sight) -> bool:
    """Once a run has ended well, where its ranks last were says nothing."""
    return sight.condition != "finished"
