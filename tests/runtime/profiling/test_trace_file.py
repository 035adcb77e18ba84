from pathlib import Path

import pytest
import torch

from stepwatch.analysis.readers.kineto.names import LEFT_OUT
from stepwatch.formats.trace import TraceMetadata
from stepwatch.runtime.profiling import trace_file
from stepwatch.runtime.profiling.pairing import GlooCalls, Issued
from tests.callbacks.profiling import events, load, names

ODD_NAMES = ['say "hi"', '", "pid": 1', "{"]
# As torch 2.4 lays it out.
OLDER = b"""
{
  "schemaVersion": 1,
  "distributedInfo": {"backend": "gloo", "rank": 1},
  "baseTimeNanoseconds": 1000,
  "traceEvents": [
  {
    "ph": "X", "cat": "user_annotation", "name": "gloo:all_reduce", "pid": 7, "tid": 9,
    "ts": 50.5, "dur": 3.0,
    "args": {
      "External id": 513,"Input Dims": [[2, 4]], "Ev Idx": 0
    }
  },
  {
    "ph": "X", "cat": "user_annotation", "name": "a"b", "pid": 7, "tid": 7,
    "ts": 60.5, "dur": 3.0
  }
  ],
  "traceName": "t.json"
}"""


def finish(source, issued=(), shapes=False):
    calls = GlooCalls(list(issued), {}, None)
    trace_file.finish_trace(
        source, "out.gz", TraceMetadata(rank=0, world_size=1), calls, None, shapes
    )
    return load("out.gz")


@pytest.fixture
def exported():
    with torch.profiler.profile(record_shapes=True) as profiler:
        for name in ODD_NAMES:
            with torch.profiler.record_function(f"odd {name}"):
                torch.ones(3, 3).sum()
    profiler.export_chrome_trace("raw.json")
    return "raw.json"


def test_odd_names_become_valid_json_wherever_the_blocks_end(exported, monkeypatch):
    whole = finish(exported)
    monkeypatch.setattr(trace_file, "_BLOCK_BYTES", 37)

    assert names(whole, "odd") == [f"odd {name}" for name in ODD_NAMES]
    assert finish(exported) == whole


def test_operators_lose_their_shapes_and_nothing_else(exported):
    lean, full = finish(exported), finish(exported, shapes=True)

    assert events(full, "aten::sum")[0]["args"]["Input Dims"][0] == [3, 3]
    for event in events(full, "aten::"):
        for key in ("Concrete Inputs", "Input type", "Input Strides", "Input Dims"):
            event["args"].pop(key, None)
    assert lean == full


def test_an_older_layout_is_understood():
    Path("raw.json").write_bytes(OLDER)
    trace = finish("raw.json", [Issued("0", 4, "gloo:all_reduce", 8, 0)])

    assert trace["stepwatch"]["collectives"] == [{"id": 513, "group": "0", "seq": 4}]
    assert trace["distributedInfo"]["rank"] == 1
    assert names(trace, "a") == ['a"b']


def test_kernels_that_were_launched_in_a_gap_are_dropped_wherever_they_ran():
    def event(category, name, start, arguments=""):
        head = f'"ph": "X", "cat": "{category}", "name": "{name}", "pid": 7, "tid": 7'
        times = f'"ts": {start}, "dur": {10.0 if name == LEFT_OUT else 1.0}'
        return f'\n  {{\n    {head},\n    {times},\n    "args": {{{arguments}}}\n  }},'

    added = [
        event("kernel", "kernel of training", 105.0, '"correlation": 1'),
        event("kernel", "kernel of validation", 120.0, '"correlation": 2'),
        event("cuda_runtime", "launch of training", 95.0, '"correlation": 1'),
        event("cuda_runtime", "launch of validation", 102.0, '"correlation": 2'),
        '\n  {\n    "ph": "f", "id": 2, "ts": 120.0,\n "cat": "ac2g", "name": "ac2g"\n  },',
        event("user_annotation", LEFT_OUT, 100.0),
    ]
    start = b'"traceEvents": ['
    Path("raw.json").write_bytes(OLDER.replace(start, start + "".join(added).encode()))

    kept = names(finish("raw.json"), ("kernel", "launch", "ac2g"))
    assert kept == ["launch of training", "kernel of training"]


def test_a_cut_off_export_is_refused():
    Path("raw.json").write_bytes(OLDER[: OLDER.index(b"}\n  ]") + 1])

    with pytest.raises(OSError, match=r"raw\.json is cut off; is that disk full"):
        finish("raw.json")
