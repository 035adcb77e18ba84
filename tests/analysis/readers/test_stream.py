"""Every form in which a trace arrives gives the clean file's result."""

import codecs
import gzip
import json
import random
import re

import pytest

from stepwatch.analysis.readers import source
from stepwatch.analysis.readers.kineto import repair, stream
from stepwatch.analysis.readers.kineto.reader import read_events
from stepwatch.common.errors import InputError
from tests.analysis.readers.traces import (
    START,
    essence,
    job,
    kineto_text,
    read,
    read_bytes,
    training,
)

pytestmark = pytest.mark.usefixtures("either_size")

CLEAN = kineto_text(training())
PARSED = json.loads(CLEAN)
NESTED = b'"args": {"list": [{"name": 1}, {"name": "}, {"}, {"ts": [3]}], "correlation"'

REWRITTEN = {
    "gzip": gzip.compress(CLEAN),
    "gzip in two members, padded": gzip.compress(CLEAN[:999])
    + gzip.compress(CLEAN[999:])
    + b"\0\0",
    "one line": json.dumps(PARSED, separators=(",", ":")).encode(),
    "indented by 8": json.dumps(PARSED, indent=8).encode(),
    "tabs": json.dumps(PARSED, indent="\t").encode(),
    "spaces around colons": json.dumps(PARSED, separators=(" , ", " : ")).encode(),
    "sorted keys": json.dumps(PARSED, sort_keys=True, indent=1).encode(),
    "CRLF": CLEAN.replace(b"\n", b"\r\n"),
    "BOM": codecs.BOM_UTF8 + CLEAN,
    "UTF-16": CLEAN.decode().encode("utf-16"),
    "keys after the events": json.dumps(
        {"traceEvents": training(), "deviceProperties": [{"id": 0}, {"id": 1}], **job()}
    ).encode(),
    "shuffled": kineto_text(random.Random(1).sample(training(), len(training()))),
    "ids as text": re.sub(rb'"(pid|tid)": (\d+)', rb'"\1": "\2"', CLEAN),
    "times as text": re.sub(rb'"(ts|dur)": ([\d.]+)', rb'"\1": "\2"', CLEAN),
    "objects among the arguments": CLEAN.replace(b'"args": {"correlation"', NESTED),
    "two layouts": CLEAN.replace(b'{\n    "ph": "X", "cat": "kernel"', b'{"ph":"X","cat":"kernel"'),
    "old categories": CLEAN.replace(b'"cpu_op"', b'"Operator"')
    .replace(b'"kernel"', b'"Kernel"')
    .replace(b'"cuda_runtime"', b'"Runtime"')
    .replace(b'"gpu_memcpy"', b'"Memcpy"')
    .replace(b"Input Dims", b"Input dims"),
    "launches by the driver": CLEAN.replace(b"cuda_runtime", b"cuda_driver").replace(
        b"cudaLaunchKernel", b"cuLaunchKernelEx"
    ),
}


@pytest.mark.parametrize("form", REWRITTEN)
def test_a_rewritten_trace_gives_the_same_summary_and_no_warning(form):
    summary = read_bytes(REWRITTEN[form])
    assert essence(summary) == essence(read_bytes(CLEAN))
    assert summary.warnings == []
    assert len(summary.collectives) == 3


def test_a_bare_array_takes_its_rank_from_the_file_name():
    summary = read_bytes(json.dumps(training()).encode(), "rank-1.json")
    ignored = ("world_size", "backend")
    assert essence(summary, *ignored) == essence(read_bytes(CLEAN), *ignored)
    assert summary.warnings == []


NAMES = {
    b'a"b': ('a"b', repair.QUOTES),
    b'say "hi", then {"x"}!': ('say "hi", then {"x"}!', repair.QUOTES),
    b'"quoted"': ('"quoted"', repair.QUOTES),
    b'x["key"]': ('x["key"]', repair.QUOTES),
    b'f("a", "b")': ('f("a", "b")', repair.QUOTES),
    b'{"a": "b"}': ('{"a": "b"}', repair.QUOTES),
    b'{"a": "b", "c": 1}': ('{"a": "b", "c": 1}', repair.QUOTES),
    b"line\nbreak\x01": ("line\nbreak\x01", repair.CONTROLS),
    b"caf\xe9": ("caf\ufffd", repair.ENCODING),
    rb"C:\Users\new\train.py": (r"C:\Users\new\train.py", repair.BACKSLASHES),
    b"D:\\data\\": ("D:\\data\\", repair.BACKSLASHES),
}


@pytest.mark.parametrize("written", NAMES)
def test_a_name_that_breaks_the_json_is_read_as_it_was_meant(written):
    meant, note = NAMES[written]
    summary = read_bytes(CLEAN.replace(b"my block", written))
    valid = read_bytes(CLEAN.replace(b'"my block"', json.dumps(meant).encode()))
    assert essence(summary) == essence(valid)
    assert meant in {span.name for span in summary.spans}
    assert summary.warnings == [note]


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [
        (b'{"correlation"', b'{"occupancy": N/A, "correlation"', repair.BARE_WORDS),
        (b'{"correlation"', b'{"a": -nan, "b": [inf, 1], "correlation"', repair.BARE_WORDS),
        (b'{"correlation"', b'{"Process Group Description": , "correlation"', repair.EMPTY_VALUES),
        (b'["float"]}', b'["float"], "Process Group Description": }', repair.EMPTY_VALUES),
        (b'["float"]}', b'["float"], "Call stack": "\xff"}', repair.ENCODING),
        (b'["float"]}', b'["float"],}', repair.COMMAS),
        (b"}\n  ],", b"},\n  ],", None),
        (b'"traceName"', b'"INFO": ["a "b" c", "said "no""], "traceName"', repair.QUOTES),
        (b'"t.json"', rb'"C:\logs\t.json"', repair.BACKSLASHES),
        (b'"schemaVersion": 1', b'"user": "a"b", "schemaVersion": 1', repair.QUOTES),
        (b'"schemaVersion": 1', b'"gpu": N/A,\n "schemaVersion": 1', repair.BARE_WORDS),
    ],
)
def test_invalid_json_is_repaired_with_a_note(old, new, note):
    assert old in CLEAN
    summary = read_bytes(CLEAN.replace(old, new))
    assert essence(summary) == essence(read_bytes(CLEAN))
    assert summary.warnings == ([note] if note else [])


@pytest.mark.parametrize(
    "damage", [b'"name": [[ "x', b'"name": "x"}], "y": "', b'"name": 7, "x": "']
)
def test_an_event_beyond_repair_costs_only_itself(damage):
    summary = read_bytes(CLEAN.replace(b'"name": "my block', damage, 1))
    others = training()
    others.remove(next(each for each in others if each["name"] == "my block"))
    assert essence(summary) == essence(read(others))
    assert summary.warnings == [f"{stream.LOST_EVENTS} (1)"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_off_file_gives_what_it_has(pack):
    cut = CLEAN.rindex(b"ncclKernel") + 40
    summary = read_bytes(pack(CLEAN[:cut]))
    assert [collective.step for collective in summary.collectives] == [5, 6]
    assert (summary.rank, summary.warnings) == (1, [source.CUT_OFF])


def test_a_cut_off_gzip_stream_gives_what_it_has():
    packed = gzip.compress(CLEAN, compresslevel=0)
    summary = read_bytes(packed[: packed.rindex(b"ncclKernel")])
    assert (len(summary.collectives), summary.warnings) == (2, [source.CUT_OFF])


def test_absolute_times_keep_their_nanoseconds():
    def absolute(match):
        return b'"ts": %d.047' % (1712195495519689 + int(match[1]))

    summary = read_bytes(re.sub(rb'"ts": (\d+)[.\d]*', absolute, CLEAN))
    assert summary.origin_ns == (1712195495519689 + START) * 1000
    assert [collective.start for collective in summary.collectives] == [520.047, 1520.047, 2520.047]


def test_relative_times_are_added_to_the_base():
    summary = read(training(), {"baseTimeNanoseconds": 1711964646000000001})
    assert summary.origin_ns == 1711964646000000001 + START * 1000
    assert summary.file_origin_us == START


def test_an_event_at_time_zero_does_not_stretch_the_trace():
    events = [{**each, "ts": each["ts"] + 1.7e15} for each in training()]
    events.insert(20, {**events[-1], "ts": 0})
    summary = read(events)
    assert summary.duration == 3000
    assert summary.warnings == ["skipped events whose times are impossible (1)"]


def test_read_events_gives_every_event_repaired(tmp_path):
    (tmp_path / "t.gz").write_bytes(gzip.compress(CLEAN.replace(b"my block", b"my\tblock")))
    expected = json.loads(CLEAN.replace(b"my block", rb"my\tblock"))["traceEvents"]
    assert [each for block in read_events(tmp_path / "t.gz") for each in block] == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"", "is empty"),
        (b"step 1: loss 0.5", "not JSON"),
        (b"\x1f\x8bjunk junk junk junk", "gzip data is damaged"),
        (CLEAN[:50], "cut off"),
        (CLEAN[: CLEAN.index(b'"ph"')], "cut off before its first event"),
        (b'{"traceEvents": []}', "has no events"),
        (b'{"learning_rate": 0.1}', 'no "traceEvents"'),
        (b'{"traceEvents": 5}', 'no "traceEvents"'),
        (b'[{"loss": 1}]', 'no "traceEvents"'),
    ],
)
def test_an_unusable_file_is_named_with_the_cause(text, cause):
    with pytest.raises(InputError, match=f"^bad.json: .*{cause}"):
        read_bytes(text, "bad.json")
