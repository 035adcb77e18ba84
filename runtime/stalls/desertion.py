"""Whether rank 0, which announces a run's success, has left the others waiting for it."""

from ...common.polling import comes_true
from ..ranks.link import RankLink
from .messages import STALLS, StallState

_PATIENCE_SECONDS = 3.0


def ranks_left_waiting(link: RankLink, steps_done: int) -> list[int]:
    """For a run that ends short of its plan. As a rule all stop together, and this is quick."""
    waiting: list[int] = []
    readings, first_reading = -1, link.readings

    def is_settled() -> bool:
        nonlocal readings
        if readings == (readings := link.readings):
            return False
        heard = {rank: status for rank, status, _ in link.posts(STALLS)}
        going = {r: s for r, s in heard.items() if s.state is not StallState.LEFT}
        waiting[:] = (r for r, s in going.items() if s.is_waiting and s.train_step > steps_done)
        # A short run can end before rank 0 has heard of the others, or even knows who has joined.
        knows_roster = readings >= first_reading + 2
        expected = len(link.roster) if knows_roster else link.world_size
        return len(heard) >= expected and len(waiting) == len(going)

    comes_true(lambda: link.is_cut_off or is_settled(), _PATIENCE_SECONDS + 2 * link.round_seconds)
    return waiting
