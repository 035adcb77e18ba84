"""The link, a run's identity, and every protocol after an outage."""

import os
import random
import time

import pytest
import torch.distributed as dist

from stepwatch.runtime.ranks import membership
from stepwatch.runtime.ranks.link import Topic
from stepwatch.runtime.ranks.store import Store
from tests.runtime.ranks.job import Job
from tests.support.ranks import store_on_loopback

pytestmark = pytest.mark.usefixtures("no_faults")
PARCELS = Topic("parcels", int, int)


@pytest.fixture(params=["server", "file"])
def raw(request):
    return store_on_loopback() if request.param == "server" else dist.FileStore("store", -1)


@pytest.fixture
def new_attempt(monkeypatch):
    def restart():
        born = time.time()
        monkeypatch.setattr(membership, "_taken_part_in", set())
        monkeypatch.setattr(membership.psutil.Process, "create_time", lambda _: born)
        monkeypatch.setattr(membership, "_PATIENCE_SECONDS", 0.04)

    return restart


def agree(raw, rank):
    return membership.agree_on_run(Store(raw), Store(raw), "open", rank)


def test_the_store_never_waits_for_a_missing_key_and_makes_none(raw):
    store, keys = Store(raw), raw.num_keys()
    assert (store.get("a"), raw.num_keys()) == (None, keys)
    assert [store.swap("a", b"", value) for value in (b"1", b"2")] == [b"1", b"1"]
    assert (store.get("a"), store.get_existing(["a"])) == (b"1", [b"1"])


def test_ranks_share_an_id_and_each_ranks_next_run_is_another(raw):
    first = {agree(raw, rank) for rank in (2, 0, 1)}
    second = {agree(raw, rank) for rank in (1, 2, 0)}
    assert len(first) == len(second) == 1 and first != second
    assert [dead for _, dead in first | second] == [None, None]


@pytest.mark.parametrize("had_joined", [(0, 1), (0,)])
def test_a_new_attempt_is_a_new_run_also_for_a_rank_that_had_not_joined(
    raw, new_attempt, had_joined
):
    (old,) = {agree(raw, rank)[0] for rank in had_joined}
    new_attempt()
    (new, dead), other = agree(raw, 1), agree(raw, 0)
    assert (dead, other) == (old, (new, None)) and new != old


def test_a_run_that_only_seems_old_is_joined_if_it_shows_life(raw, new_attempt, monkeypatch):
    run_id, _ = agree(raw, 0)
    new_attempt()
    monkeypatch.setattr(
        membership.time, "sleep", lambda _: raw.set(f"stepwatch/{run_id}/bulletin", "1")
    )
    assert agree(raw, 1) == (run_id, None)


def test_the_last_rank_to_leave_removes_every_key():
    server = store_on_loopback()
    keys, job = server.num_keys(), Job(4, server)
    job.run(1)
    job.hang(0, frozen=True)
    job.run(35)
    job.ranks[3].link.send(PARCELS, b"never fetched")
    for rank in job.ranks:
        assert server.num_keys() > keys
        rank.link.leave()
    assert server.num_keys() == keys


def test_a_parcel_above_the_stores_limit_arrives_and_leaves_nothing_there():
    job = Job(3, store_on_loopback())
    job.run(1)
    keys, sent = job.store.num_keys(), [random.Random(0).randbytes(9_000_000), b"small"]
    for rank, parcel in zip(job.ranks[1:], sent, strict=True):
        rank.link.send(PARCELS, parcel)
    job.run(0.3)
    assert [list(job.ranks[0].link.parcels(PARCELS)) for _ in range(2)] == [sent, []]
    assert job.store.num_keys() == keys + 1  # The list of parcels.


@pytest.mark.parametrize("loses_its_keys", [False, True])
def test_every_use_comes_back_after_the_store_has_been_away(loses_its_keys, log):
    job = Job(3)
    job.run(5)
    job.take_store_away()
    job.ranks[1].link.send(PARCELS, b"summary")
    job.ranks[0].listener.on_slowdown("slowdown")
    job.slow = {2: 0.05}
    job.run(10)
    job.take_store_away(False)
    for rank in job.ranks if loses_its_keys else ():
        rank.backend.connection.raw = job.store = job.store if rank.rank else dist.HashStore()
    job.run(30)
    assert list(job.ranks[0].link.parcels(PARCELS)) == [b"summary"]
    assert [finding.ranks for _, finding in job.findings("straggler")] == [(2,)]
    assert job.ranks[0].windows[-1:] == job.ranks[1].windows == job.ranks[2].windows != []
    job.hang(1)
    job.run(31)
    assert job.verdicts() == [(0, (1,))]
    assert (
        len(log.having("cannot reach the store")) == len(log.having("reaches the store again")) == 2
    )


@pytest.mark.parametrize("size", [2, 400])
def test_a_healthy_rank_makes_few_calls_whatever_the_size(size):
    job = Job(2)
    link = job.ranks[1].link
    link.__init__(type(link._backend)(1, size, job.store), link._run_id, "open", job.clock)
    for _ in range(100):
        job.clock.advance(link.round_seconds)
        link.post(PARCELS, 1)
        link.exchange()
    assert link._backend.connection.calls <= 200
    assert link.round_seconds >= size / 1600


def test_a_file_store_hardly_grows_and_still_shows_a_straggler():
    job = Job(2, dist.FileStore("store", -1), in_a_file=True)
    job.slow = {1: 0.05}
    job.run(10)
    assert len(job.findings("straggler")) == 1
    for _ in range(60):
        job.clock.advance(9.9)
        job.run(0.1)
    before = os.path.getsize("store")
    for _ in range(360):
        job.clock.advance(9.9)
        job.run(0.1)
    assert (os.path.getsize("store") - before) * 24 / 2 < 2e6  # A rank and day.


def test_with_too_few_files_on_the_stores_host_no_rank_connects(log):
    job = Job(3)
    job.ranks[0].backend.why_no_more_connections = lambda: "too few files"
    for rank in job.ranks[1:]:
        rank.backend.own_store = pytest.fail
    job.run(1)
    calls = [rank.backend.connection.calls for rank in job.ranks]
    job.hang(1)
    job.run(31)
    assert [rank.backend.connection.calls for rank in job.ranks] == calls
    assert len(log.having("too few files; each rank is watched alone")) == 1
    assert (1, (1,)) in job.verdicts()
