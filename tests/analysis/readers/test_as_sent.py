"""Traces as people send them: packed, compressed, merged, or from another device."""

import gzip
import json
import shutil
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest

from stepwatch._cli import main
from stepwatch.analysis.analyze import analyze
from stepwatch.analysis.readers import archives
from stepwatch.common.errors import InputError
from tests.analysis.readers.traces import annotation, event, job, kineto_text, operator
from tests.analysis.synthetic import data_parallel

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def figures(analysis):
    (window,) = analysis.windows
    ranks = [(r.rank, r.matched, r.wait_us, r.transfer_us, r.compute_us) for r in window.ranks]
    return window.verdict.headline, ranks


@pytest.fixture
def clean(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    data_parallel(delays={2: 5000}).write("run")
    Path("run/notes.txt").write_text("notes")
    yield figures(analyze("run"))
    assert list(Path(tempfile.tempdir).iterdir()) == []


def packed(kind):
    path = Path(shutil.make_archive("sent/run", kind.removeprefix("zstd "), ".", "run"))
    if kind == "zstd tar":
        path.write_bytes(zstd.compress(path.read_bytes()))
        return path.rename("sent/run.tar.zst")
    return path


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar", "bztar", "zstd tar"])
def test_an_archive_gives_what_its_folder_does(clean, kind):
    path = packed(kind)
    assert figures(analyze(path)) == figures(analyze("sent")) == clean
    assert analyze(path).windows[0].ranks[1].source.endswith(f"{path}/run/rank1.pt.trace.json")


@pytest.mark.parametrize("compress", [zstd.compress, gzip.compress])
def test_compressed_traces_alone_and_in_a_zip_from_a_mac(clean, compress):
    with zipfile.ZipFile("run.zip", "w") as archive:
        for path in Path("run").glob("*.json"):
            path.write_bytes(compress(path.read_bytes()))
            archive.write(path)
            archive.writestr(f"__MACOSX/run/._{path.name}", b"\0\5\26\7")
    assert figures(analyze("run")) == figures(analyze("run.zip")) == clean


def test_a_cut_off_archive_gives_the_traces_before_the_cut_and_says_so(clean):
    path = packed("tar")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    analysis = analyze(path)
    assert [rank.rank for rank in analysis.windows[0].ranks][:2] == [0, 1]
    assert "could not be unpacked to its end" in analysis.unreadable[0].reason


def test_an_archive_writes_nothing_outside_its_temporary_folder(clean, tmp_path):
    with tarfile.open("run.tar", "w") as archive:
        for rank, name in enumerate(["../../a.json", f"{tmp_path}/b.json", "..\\c.json", "d.json"]):
            member = archive.gettarinfo(f"run/rank{rank}.pt.trace.json")
            member.name = name
            with open(f"run/rank{rank}.pt.trace.json", "rb") as file:
                archive.addfile(member, file)
    assert figures(analyze("run.tar")) == clean
    assert list(tmp_path.glob("*.json")) == []


def test_an_archive_without_traces_or_past_the_limit_is_refused(clean, monkeypatch):
    monkeypatch.setattr(archives, "EXPANSION_JUDGED_FROM", 1000)
    for text, cause in [("notes", "holds no profiler traces"), ("[" * 10**6, "expands past")]:
        with zipfile.ZipFile("sent.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("file", text)
        with pytest.raises(InputError, match=cause):
            analyze("sent.zip")


def kernels_in_timeline(path):
    assert main(["analyze", str(path), "--perfetto", "timeline.json"]) == 0
    events = json.loads(Path("timeline.json").read_text())["traceEvents"]
    return sorted(each["ts"] for each in events if each.get("cat") == "kernel")


@pytest.mark.parametrize("told_by", ["args", "pid"])
def test_a_file_that_merges_ranks_gives_what_their_own_files_do(clean, told_by, either_size):
    events = []
    for rank in range(4):
        for each in json.loads(Path(f"run/rank{rank}.pt.trace.json").read_text())["traceEvents"]:
            if told_by == "args":
                each["args"]["rank"] = rank
            else:
                each["pid"] = f"rank {rank}: {each['pid']}"
            events.append(each)
    Path("merged.json").write_text(json.dumps({"traceEvents": events}))
    assert figures(analyze("merged.json")) == clean
    timeline = kernels_in_timeline("run")
    assert kernels_in_timeline("merged.json") == kernels_in_timeline(packed("zip")) == timeline


@pytest.mark.parametrize(
    ("work", "backend"),
    [([event("mtia_ccp_events", "pe_exec", 20, 500)], "gloo"), ([], "mccl")],
)
def test_a_device_that_cannot_be_read_is_no_cpu(work, backend):
    events = [annotation("ProfilerStep#1", 0, 900), operator("aten::mm", 5, 10), *work]
    Path("trace.json").write_bytes(kineto_text(events, job(0, 1, backend=backend)))
    (window,) = analyze("trace.json").windows
    assert (window.device, window.verdict.kind) == ("unknown", "unknown")
    assert window.ranks[0].compute_us is None
