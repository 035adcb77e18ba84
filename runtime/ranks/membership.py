"""How ranks agree on a run's id without waiting for each other, and leave no key behind.

A *slot* holds the id of the run that is open. Each rank can take its seat in a run only once, so
a rank that finds its seat taken knows that the run is an earlier one, and opens the next.
"""

import secrets
import time

import psutil

from ...common.polling import comes_true
from .store import Store

_CLOSING = b"closing"
_PATIENCE_SECONDS = 2.0
_taken_part_in: set[tuple[str, int]] = set()


def new_run_id() -> str:
    """Ids sort by their start, also within a second."""
    now = time.time()
    fraction = f"{int(now % 1 * 1000):03}{secrets.token_hex(2)}"
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{fraction}"


def agree_on_run(slots: Store, runs: Store, slot: str, rank: int) -> tuple[str, str | None]:
    """The id of this rank's run, and that of a dead attempt's run if this rank replaced one."""
    while True:
        held, dead = slots.get(slot) or b"", None
        if held == _CLOSING:
            if comes_true(lambda: slots.get(slot) != _CLOSING, _PATIENCE_SECONDS):
                continue
        elif held:
            run_id, opener, opened = held.decode().split()
            if (run_id, rank) not in _taken_part_in:
                run, dead = runs.under(run_id), run_id
                if take_seat(run, rank) and _is_live(run, opener, float(opened)):
                    _taken_part_in.add((run_id, rank))
                    return run_id, None
        run_id = new_run_id()
        own = f"{run_id} {rank} {time.time()}".encode()
        take_seat(runs.under(run_id), rank)  # First, or the next rank could close the run again.
        if slots.swap(slot, held, own) == own:
            _taken_part_in.add((run_id, rank))
            return run_id, dead
        remove_keys(runs.under(run_id))


def take_seat(run: Store, rank: int) -> bool:
    """False if this rank, or its process of an earlier attempt, has taken it before."""
    token = secrets.token_hex(8).encode()
    if run.swap(f"post/{rank}", b"", token) != token:
        return False
    run.append("roster", b"%d " % rank)
    run.add("present", 1)
    return True


def roster(run: Store) -> list[int]:
    return [int(rank) for rank in (run.get("roster") or b"").split()]


def close_slot(slots: Store, slot: str, run_id: str) -> None:
    """In two steps, since a plain delete could hit the run that another rank opens meanwhile."""
    held = slots.get(slot) or b""
    if held.startswith(run_id.encode()) and slots.swap(slot, held, _CLOSING) == _CLOSING:
        slots.delete(slot)


def remove_keys(run: Store) -> None:
    posts = [f"post/{rank}" for rank in roster(run)]
    for key in posts + (run.get("parcels") or b"").decode().split():
        run.delete(key)
    for name in ("bulletin", "stand-in", "parcels", "crash", "failed", "present", "roster"):
        run.delete(name)


def _is_live(run: Store, opener: str, opened: float) -> bool:
    """A run that is older than this process is a dead attempt's, unless the clocks just differ."""
    if opened > psutil.Process().create_time():
        return True

    def pulse() -> object:
        return run.get("bulletin"), run.get(f"post/{opener}")

    first = pulse()
    return comes_true(lambda: pulse() != first, _PATIENCE_SECONDS)
