import pytest

from stepwatch.runtime.pytorch.communication import Communication, from_reducer

RECORD = {
    "forward_compute_time_start": 10e9,
    "backward_compute_time_start": 11e9,
    "backward_compute_time_end": 14e9,
    "backward_comm_time_start": 12e9,
    "backward_comm_time_end": 17e9,
}


def test_overlap_and_the_exposed_rest_follow_from_the_moments():
    assert from_reducer(RECORD, on_host=True) == Communication(0, 1, 4, 2, 7, 5, 2, 3)


@pytest.mark.parametrize("unrecorded", [-1, 0, 9e9])
def test_an_unrecorded_or_stale_moment_gives_none(unrecorded):
    found = from_reducer({**RECORD, "backward_comm_time_end": unrecorded}, on_host=True)
    assert found == Communication(0, 1, 4, 2, None, None, None, None)
    assert from_reducer({}, on_host=True) is None


def test_a_gpu_takes_durations_from_the_reducers_events():
    timed = {**RECORD, "backward_comm_time": 8e9, "backward_compute_comm_overlap_time": 1e9}
    found = from_reducer(timed, on_host=False)
    assert (found.comm_seconds, found.overlap_seconds, found.exposed_seconds) == (8, 1, 7)
    assert from_reducer(RECORD, on_host=False).comm_seconds is None
