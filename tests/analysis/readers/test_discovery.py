import gzip
import json
import os
import zipfile
from pathlib import Path

import fsspec
import pytest

from stepwatch._cli import main
from stepwatch.analysis.readers import reader
from stepwatch.analysis.readers.discovery import find_traces
from stepwatch.analysis.readers.reader import summarize
from stepwatch.analysis.summary import RankSummary
from stepwatch.common.errors import InputError
from tests.analysis.readers.traces import kineto_text, training

TRACE = kineto_text(training(1))
TRACES = {
    "a/rank2.json": TRACE,
    "a/rank10.pt.trace.json.gz": gzip.compress(TRACE),
    "b/c/no extension": gzip.compress(TRACE),
    "b/old.txt": json.dumps(training(1)).encode(),
    "damaged.json": b"\0\0\0",
    "empty.json.gz": b"",
}
OTHERS = {
    "a/rank10.pt.trace.json": TRACE,
    "a/rank3.json.tmp": TRACE,
    "a/._rank2.json": b"\0\5\26\7",
    "config.json": b'{"lr": 0.1}',
    "losses.json": b'[{"loss": 0.1}]',
    "analysis.json": b'{"format": 1, "windows": [' + b"0," * 99_999 + b"0]}",
    "merged.json.gz": gzip.compress(b'{"format": 1, "traceEvents": []}'),
    "events.jsonl": b'{"a": 1}\n{"a": 2}\n',
    "log.gz": gzip.compress(b"traceEvents"),
    "model.pt": os.urandom(100),
}


def fill(root):
    system, folder = fsspec.core.url_to_fs(root)
    for name, content in {**TRACES, **OTHERS}.items():
        system.makedirs(f"{folder}/{name}".rpartition("/")[0], exist_ok=True)
        system.pipe(f"{folder}/{name}", content)


@pytest.mark.parametrize(
    "form", ["run [1]", "file://{}/run", "memory://{}/run", "memory://{}/run/"]
)
def test_a_folder_gives_its_traces_whole_or_damaged_and_nothing_else(tmp_path, form):
    root = form.format(tmp_path)
    fill(root)
    found = find_traces(root)
    assert found == [f"{root.rstrip('/')}/{name}" for name in TRACES]
    assert [len(summarize(path).collectives) for path in found[:4]] == [1] * 4


def test_traces_are_read_from_inside_an_archive(tmp_path):
    with zipfile.ZipFile("run.zip", "w") as archive:
        archive.writestr("traces/rank1.json", TRACE)
        archive.writestr("traces/notes.txt", "notes")
    (found,) = find_traces(f"zip://traces::file://{tmp_path}/run.zip")
    assert summarize(found).rank == 1


@pytest.mark.parametrize("root", ["run", "memory://patterns"])
def test_a_pattern_is_expanded(root):
    fill(root)
    (found,) = find_traces(f"{root}/a/rank?.json")
    assert found.endswith("a/rank2.json") and summarize(found).rank == 1


def test_a_named_file_is_taken_whatever_it_holds_and_each_trace_only_once():
    fill("run")
    Path("run/a/loop").symlink_to("..")
    os.mkfifo("run/a/pipe.json")
    found = find_traces([Path("run"), "run/a/rank2.json", "./run/a", "run/config.json"])
    assert sorted(map(os.path.basename, found)) == sorted(
        map(os.path.basename, [*TRACES, "config.json"])
    )


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("nowhere", "no such file"),
        ("nowhere/*.json", "no such file"),
        ("memory://nowhere", "no such file"),
        ("nonsense://bucket/x", "cannot be read: Protocol not known"),
        (".", "no profiler traces"),
    ],
)
def test_a_path_without_traces_is_named(path, cause):
    with pytest.raises(InputError) as raised:
        find_traces([path])
    assert str(raised.value).startswith(f"{path}: {cause}")


def test_no_path_at_all_is_refused():
    with pytest.raises(InputError, match="no trace file or folder"):
        find_traces([])


def test_a_reader_of_folders_needs_only_its_place_in_the_table(monkeypatch):
    class FolderReader:
        def trace_of(self, path, *, even_damaged):
            before, found, _ = path.partition(".folder")
            return before + found if found else None

        def summarize(self, path):
            return [RankSummary(path=path, rank=0, world_size=2, duration=5.0)]

        def read_events(self, path, rank):
            yield [{"ph": "X", "name": "from a folder", "ts": 1, "dur": 2}]

    monkeypatch.setattr(reader, "READERS", [FolderReader(), *reader.READERS])
    Path("run/a.folder/inner").mkdir(parents=True)
    for name in ("a.folder/inner/trace_view.json", "a.folder/info.txt", "rank1.json"):
        Path("run", name).write_bytes(TRACE)

    assert find_traces("run") == ["run/a.folder", "run/rank1.json"]
    assert main(["analyze", "run", "--perfetto", "merged.json"]) == 0
    names = {each["name"] for each in json.loads(Path("merged.json").read_text())["traceEvents"]}
    assert {"from a folder", "ProfilerStep#5"} <= names
