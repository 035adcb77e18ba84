import gzip
import tracemalloc
from itertools import chain
from pathlib import Path

import pytest

from stepwatch.analysis.readers import source
from stepwatch.analysis.readers.kineto import events
from stepwatch.analysis.readers.reader import summarize
from stepwatch.common.errors import InputError
from tests.analysis.readers.traces import (
    kineto_text,
    launched,
    operator,
    read,
    read_bytes,
    training,
)

CLEAN = kineto_text(training())
OPENING = CLEAN[: CLEAN.index(b"my block")]


def bomb(opening, filler, mebibytes=4096):
    """Gzip members follow one another, so gigabytes cost nothing to make."""
    return gzip.compress(opening) + gzip.compress(filler * (2**20 // len(filler))) * mebibytes


@pytest.mark.parametrize(
    ("opening", "filler"),
    [(b"", b" "), (b"{", b" "), (OPENING, b"x"), (b'{"traceEvents": [', b"\n"), (CLEAN, b" ")],
    ids=["blank", "head", "name", "between events", "tail"],
)
def test_an_endless_piece_is_refused_at_the_limit(opening, filler):
    with pytest.raises(InputError, match=r"^trace.json: .*(limit of 16 MiB|not a profiler trace)"):
        read_bytes(bomb(opening, filler))


def test_gzip_that_expands_beyond_reason_is_refused(monkeypatch):
    monkeypatch.setattr(source, "EXPANSION_JUDGED_FROM", 8 << 20)
    with pytest.raises(InputError, match="limit of 200 times its size"):
        read_bytes(bomb(b'{"traceEvents": [', b'{"ph": "i", "name": "' + b"x" * 999 + b'"},'))


def test_a_file_past_the_size_limit_is_refused_unread():
    Path("huge.json").write_bytes(CLEAN[:-200])
    with open("huge.json", "ab") as file:
        file.truncate(source.MAX_TEXT_BYTES + 1)  # Sparse: it takes no room.
    with pytest.raises(InputError, match="limit of 64 GiB"):
        summarize("huge.json")


@pytest.mark.parametrize("place", [b'"rank": 1', b'"tid": 100', b'"traceName": "t.json"'])
@pytest.mark.parametrize("opener", [b"[", b'{"a":'])
def test_deep_nesting_is_refused(place, opener):
    with pytest.raises(InputError, match="limit of 100 levels"):
        read_bytes(CLEAN.replace(place, b'"x": ' + opener * 200_000 + place, 1))


def test_nesting_within_the_limit_is_read_even_in_a_damaged_event():
    nested = b'"x": ' + b"[" * 90 + b"N/A" + b"]" * 90 + b', "correlation"'
    assert len(read_bytes(CLEAN.replace(b'"correlation"', nested)).collectives) == 3


def test_memory_is_a_fraction_of_the_file(as_large):
    as_large(50_000)
    kernels = [launched("gemm" * 100, 4000 + n, 4000 + 2 * n, 1, stream=7) for n in range(5000)]
    Path("long.json").write_bytes(text := kineto_text([*training(), *chain(*kernels)]))
    read_bytes(CLEAN)  # Imports are not the file's cost.
    tracemalloc.start()
    try:
        assert len(summarize("long.json").compute) == 5003
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < len(text) / 2


def test_too_many_operators_are_packed_at_the_same_length_and_within_their_step(monkeypatch):
    monkeypatch.setattr(events, "MOST_OPERATOR_INTERVALS", 100)
    starts = [10_000 * step + 10 * index for step in range(4) for index in range(50)]
    summary = read([operator("aten::mm", start, 7) for start in starts])
    assert len(summary.compute) < 100
    lengths = summary.compute[:, 1] - summary.compute[:, 0]
    assert [lengths[summary.compute[:, 0] // 10_000 == step].sum() for step in range(4)] == [
        350
    ] * 4
    assert "overlap is approximate" in summary.warnings[0]
