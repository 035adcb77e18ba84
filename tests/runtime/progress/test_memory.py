import math
import multiprocessing
import random

import pytest

from stepwatch.common import memory
from stepwatch.common.memory import MemoryLimit, RankMemory
from stepwatch.integrations.loop import TimeMonitor, track
from stepwatch.runtime.progress import usage_watch
from stepwatch.runtime.progress.memory_growth import GrowthDetector
from tests.integrations.adapters import events, on_fake_clock

MB, GB = 10**6, 10**9


def first_growth(used_at, seconds=3600, step_seconds=1):
    detector = GrowthDetector()
    for now in range(0, seconds, max(seconds // 3600, 1)):
        used = int(4 * GB + used_at(now))
        if growth := detector.add(now, now // step_seconds, used, 64 * GB - used):
            return growth
    return None


@pytest.mark.parametrize(("rate", "seconds"), [(50 * MB, 600), (MB, 3600), (MB / 50, 7 * 86400)])
def test_a_leak_is_found_under_the_noise_of_each_step(rate, seconds):
    noise = random.Random(0)
    growth = first_growth(lambda now: rate * now + noise.uniform(0, 500 * MB), seconds)
    assert growth.bytes_a_second == pytest.approx(rate, rel=0.25)


HEALTHY = {
    "noise": lambda now: random.Random(now).uniform(0, 2 * GB),
    "a cache that fills": lambda now: 20 * GB * (1 - math.exp(-now / 10)),
    "an allocator that warms up": lambda now: GB * math.log1p(now),
    "one jump": lambda now: 20 * GB * (now > 900),
    "garbage that is collected": lambda now: now % 8 * 100 * MB,
    "too slow to matter": lambda now: now * 1000,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_process_gets_no_finding(name):
    assert first_growth(HEALTHY[name]) is None


def test_a_buffer_that_fills_within_one_step_is_no_leak():
    assert first_growth(lambda now: min(now, 300) * 100 * MB, step_seconds=400) is None


def test_one_finding_has_the_rank_the_rate_and_the_time_left(monkeypatch, log, without_reports):
    monitor = TimeMonitor(stall_seconds=1e9)
    clock = on_fake_clock(monitor)
    began = clock()

    def used(*_):
        return int(clock() - began) * 50 * MB

    monkeypatch.setattr(RankMemory, "read", used)
    monkeypatch.setattr(usage_watch, "memory_limit", lambda _: MemoryLimit(used(), 3700 * MB))
    with track(monitor, steps=100) as run:
        for _ in run.train(range(100)):
            with monitor._run._closing:  # Else the run's own thread would tick at other moments.
                clock.advance(1)
                monitor._run.job.tick(clock())
    (line,) = log.having("MEMORY")
    assert line.startswith("stepwatch: MEMORY: rank 0, host memory on ")
    assert "has grown by 3 GB a minute (50 MB a step) for 12 s" in line
    assert "will reach its limit of 3.7 GB in 59 s, before the run's end" in line
    assert [alert.kind for alert in monitor.progress.alerts] == ["memory"]
    assert events("usage")[-1]["host_mb"][0] > 4500


def grow_when_asked(pipe):
    pipe.send(pipe.recv())
    kept = b"x" * pipe.recv()
    pipe.send(len(kept))
    pipe.recv()


def test_what_a_loader_worker_gains_counts_for_its_rank():
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("fork").Process(target=grow_when_asked, args=(theirs,))
    rank = RankMemory()
    readings = [rank.read()]
    worker.start()
    try:
        for size in (0, 200 * MB):
            ours.send(size)
            ours.recv()
            readings.append(rank.read())
    finally:
        worker.kill()
        worker.join()
    alone, forked, grown = readings
    assert (forked - alone, grown - alone) == pytest.approx((0, 200 * MB), abs=30 * MB)


def test_the_limit_is_that_of_the_tightest_cgroup_without_its_caches(tmp_path, monkeypatch):
    for name, limit in (("job", 900 * MB), ("job/task", "max")):
        folder = tmp_path / name
        folder.mkdir()
        (folder / "memory.max").write_text(f"{limit}\n")
        (folder / "memory.current").write_text(f"{890 * MB}\n")
        (folder / "memory.stat").write_text(f"anon 1\nactive_file {MB}\ninactive_file {2 * MB}\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_cgroups_of", lambda _: memory._cgroups_in("0::/job/task\n"))
    assert memory.memory_limit(1) == (887 * MB, 900 * MB)
