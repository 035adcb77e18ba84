import pytest

from stepwatch.runtime.stragglers.layout import PeerCall, feeder_in, find_equals
from stepwatch.runtime.stragglers.layout import PipelineRole as Role


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        ([Role(1), Role(2), Role(3)], {(0,): [0, 1, 2]}),
        ([Role(stage=at % 2) for at in range(4)], {(0,): [0, 2], (1,): [1, 3]}),
        ([Role(), Role(), Role(fed_by=0), Role(fed_by=1)], {(0,): [0, 1], (1,): [2, 3]}),
        ([Role(), Role(fed_by=0), Role(fed_by=1)], {(0,): [0], (1,): [1], (2,): [2]}),
        ([Role(5), Role(5, fed_by=0), Role(6, fed_by=1)], {(0, 1): [0, 1], (2,): [2]}),
        ([Role(fed_by=1), Role(fed_by=2), Role()], {(0,): [2], (1,): [1], (2,): [0]}),
        ([Role(), Role(fed_by=0), Role(fed_by=0)], {(0,): [0, 1, 2]}),
        ([Role(fed_by=1), Role(), Role()], {(0,): [0, 1, 2]}),
        ([Role(fed_by=1), Role(fed_by=0)], {(0,): [0, 1]}),
    ],
)
def test_who_is_whose_equal(roles, expected):
    assert dict(find_equals(dict(enumerate(roles)))) == expected


@pytest.mark.parametrize(
    ("calls", "feeder"),
    [
        ("recv:1 wait send:3 recv:3 wait send:1", 1),
        ("recv:1 recv:1 wait send:1", 1),
        ("send:3 recv:3 wait", None),  # The first stage.
        ("recv:1 send:3 wait recv:3 send:1 wait", None),  # A ring.
        ("recv:0 wait", None),  # Rank 0 hands out the batches.
        ("", None),
    ],
)
def test_a_stage_waits_for_its_input_and_returns_gradients(calls, feeder):
    words = (word.split(":") for word in calls.split())
    assert feeder_in([PeerCall(kind, *map(int, peer)) for kind, *peer in words]) == feeder
