import gzip
import json
from pathlib import Path

import pytest

from stepwatch.analysis.readers.discovery import find_traces
from stepwatch.analysis.readers.kineto import reader as kineto
from stepwatch.common.errors import InputError
from stepwatch.reports.export.perfetto import LEAD_US, write_perfetto
from tests.reports.sample_analysis import sample_analysis

CLOCKS = (5_000_000.0, 9_000_000_000.125)


@pytest.fixture
def analysis():
    """Two windows of two ranks whose files use the same ids, on clocks that are far apart."""
    analysis = sample_analysis('no"de', windows=2)
    for rank, clock in enumerate(CLOCKS):
        place = {"pid": 7, "tid": "stream 1"}
        events = [
            {"ph": "M", "name": "process_name", **place, "args": {"name": "python"}},
            {"ph": "M", "name": "process_labels", **place, "args": {"labels": "GPU 0"}},
            {"ph": "M", "name": "process_name", "pid": 8, "args": {"name": "an unused GPU"}},
            {"ph": "X", "name": "kernel", **place, "ts": clock + 10, "dur": 5, "args": {"a": 1}},
            {"ph": "s", "name": "flow", **place, "ts": clock + 10, "id": 3},
            {"ph": "f", "name": "flow", **place, "ts": str(clock + 12), "id": 3},
            {"ph": "X", "name": "long", **place, "ts": clock - 3e6, "dur": 3e6 + 20},
            {"ph": "X", "name": "long ago", **place, "ts": clock - 3e6, "dur": 1},
            {"ph": "X", "name": "timeless", **place, "ts": "N/A"},
        ]
        Path(f"rank-{rank}.json").write_text(json.dumps({"traceEvents": events}))
        for window in analysis.windows:
            window.ranks[rank].shift_us = -clock
    return analysis


def merged(analysis, name):
    write_perfetto(analysis, "timeline.json")
    events = json.loads(Path("timeline.json").read_text())["traceEvents"]
    return [event for event in events if event["name"] == name]


def test_ranks_share_one_clock_and_windows_follow_one_another(analysis):
    kernels = merged(analysis, "kernel")
    assert [each["ts"] for each in kernels] == [LEAD_US + 10] * 2 + [2 * LEAD_US + 30] * 2
    assert all((each["dur"], each["args"]) == (5, {"a": 1}) for each in kernels)


def test_each_rank_keeps_named_tracks_and_flows_of_its_own(analysis):
    names = {each["pid"]: each["args"]["name"] for each in merged(analysis, "process_name")}
    expected = ['rank 0 on no"de: GPU 0', 'rank 1 on no"de: GPU 0']
    assert [names[each["pid"]] for each in merged(analysis, "kernel")] == expected * 2
    assert len(names) == 3
    assert [each["args"]["name"] for each in merged(analysis, "thread_name")] == ["stream 1"] * 2
    ids = [each["id"] for each in merged(analysis, "flow")]
    assert ids[::2] == ids[1::2]
    assert len(set(ids)) == 4
    assert all(isinstance(each, int) for each in ids), "Perfetto drops flows with other ids"


def test_no_time_is_negative_or_missing(analysis):
    first = merged(analysis, "long")[0]
    assert (first["ts"], first["dur"]) == (0, LEAD_US + 20)
    assert merged(analysis, "long ago") == merged(analysis, "timeless") == []


def test_a_collective_shows_as_its_wait_and_then_its_transfer(analysis):
    wait = merged(analysis, "all_reduce: waiting for rank 1")[:2]
    transfer = merged(analysis, "all_reduce: transfer")[:2]
    assert [each["ts"] - LEAD_US for each in wait + transfer] == [100, 20_100, 20_100, 21_100]


def test_a_gzipped_timeline_beside_the_traces_is_not_taken_for_one(analysis):
    calls = []
    write_perfetto(analysis, "timeline.json.gz", lambda *counts: calls.append(counts))
    assert json.loads(gzip.decompress(Path("timeline.json.gz").read_bytes()))["format"] == 1
    assert calls == [(1, 4), (2, 4), (3, 4), (4, 4)]
    assert [Path(path).name for path in find_traces(".")] == ["rank-0.json", "rank-1.json"]


def test_each_batch_is_let_go_before_the_one_after_the_next_is_read(analysis, monkeypatch):
    alive = []

    class Event(dict):
        def __del__(self):
            alive.pop()

    def read_events(path, rank):
        for _ in range(20):
            assert len(alive) <= 2
            alive.append(path)
            yield [Event(ph="X", name="op", ts=CLOCKS[1], dur=1)]

    monkeypatch.setattr(kineto, "read_events", read_events)
    assert len(merged(analysis, "op")) == 80


def test_a_trace_that_has_gone_is_named_and_leaves_the_old_timeline_whole(analysis):
    Path("timeline.json").write_text("old")
    Path("rank-1.json").unlink()
    with pytest.raises(InputError, match=r"rank-1\.json"):
        write_perfetto(analysis, "timeline.json")
    assert Path("timeline.json").read_text() == "old"
