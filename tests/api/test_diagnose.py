import gzip
import itertools
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest

from stepwatch import StallReport
from stepwatch._cli import main
from stepwatch.analysis.hangs import diagnose as diagnosing
from tests.nccl.jobs import Job, Layout
from tests.nccl.monitored import write_dumps
from tests.support.needs import need_pinned_torch, need_public_data
from tests.support.ranks import run_ranks

JOB = Job(Layout(data=2, tensor=2, stages=2, batches_messages=True), "host", (5,))


@pytest.fixture
def diagnose(capsys):
    def run(*paths):
        assert main(["diagnose", *map(str, paths), "--json"]) == 0
        out, notes = capsys.readouterr()
        return StallReport.from_dict(json.loads(out)), notes

    return run


@pytest.fixture
def dumps():
    write_dumps(JOB.hung(), "dumps")
    return sorted(Path("dumps").iterdir())


@pytest.mark.parametrize(
    ("name", "cause", "culprits"),
    [("gpu-error", "device", (12, 14)), ("held-gil", "hang", (9, 14))],
)
def test_real_hangs_of_16_gpus(name, cause, culprits, diagnose):
    folder = need_public_data("hangs") / name
    report, notes = diagnose(folder)
    assert (report.cause, report.culprits, notes) == (cause, culprits, "")
    files = sorted(folder.iterdir())
    for lost in files:
        assert set(diagnose(*(each for each in files if each != lost))[0].culprits) <= set(culprits)


def test_real_dumps_of_gloo(diagnose):
    need_pinned_torch("has no flight recorder for gloo")
    run_ranks([Path(__file__).with_name("gloo_hang.py")], 4)
    for fault, form in itertools.product(("hang", "mismatch"), ("pickle", "json")):
        report, _ = diagnose(f"{fault}/{form}")
        assert (report.cause, report.culprits) == (fault, (2,)), report.message


def test_the_text_names_the_culprit_and_every_rank(dumps, capsys):
    assert main(["diagnose", "dumps"]) == 0
    first, *rest = capsys.readouterr().out.splitlines()
    assert first.startswith("STALL culprit: rank 5, with nothing pending")
    assert any(line.startswith("  rank 5: stuck") for line in rest)


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("rank_{}.json", lambda dump: json.dumps(dump, indent=2).encode()),
        ("rank{}.json", lambda dump: json.dumps(dump).encode("utf-8-sig")),
        ("job 12/trace-{}.json", lambda dump: json.dumps(dump).encode("utf-16")),
        ("rank_{}/dump.pkl", lambda dump: pickle.dumps(dump, 2)),
        ("nccl_trace_rank_{}.gz", lambda dump: gzip.compress(pickle.dumps(dump))),
    ],
)
def test_dumps_as_people_save_them(name, encode, dumps, diagnose):
    for rank, file in enumerate(dumps):
        saved = Path("saved", name.format(rank))
        saved.parent.mkdir(parents=True, exist_ok=True)
        saved.write_bytes(encode(pickle.loads(file.read_bytes())))
    Path("saved/slurm-4711.out").write_text("Watchdog caught collective operation timeout")
    Path("saved/config_3.json").write_text('{"learning_rate": 0.1}')
    Path("saved/empty_12.err").touch()
    assert diagnose("saved")[0].ranks == diagnose("dumps")[0].ranks


def test_the_only_rank_without_a_dump_is_named_if_the_waiting_leads_to_it(dumps, diagnose):
    dumps[5].unlink()
    report, notes = diagnose("dumps")
    assert (report.cause, report.culprits) == ("frozen", (5,))
    assert "nothing is known of rank 5" in notes
    dumps[4].unlink()
    assert diagnose("dumps")[0].culprits == ()


@pytest.mark.parametrize("damage", [lambda b: b[:999], lambda b: b"", lambda b: b[:2] + b[40:]])
def test_a_damaged_file_is_named_and_its_rank_is_not_blamed(damage, dumps, diagnose):
    dumps[2].write_bytes(damage(dumps[2].read_bytes()))
    report, notes = diagnose("dumps")
    assert report.culprits == (5,)
    assert "nccl_trace_rank_2: not a readable dump" in notes


def test_no_code_from_a_pickle_runs(dumps, diagnose):
    class Maker:
        def __reduce__(self):
            return os.mkdir, ("made",)

    dumps[2].write_bytes(pickle.dumps({"entries": [Maker()]}))
    assert "it would run code (posix.mkdir)" in diagnose("dumps")[1]
    assert not Path("made").exists()


def test_dumps_of_a_job_that_does_not_hang_blame_no_one(diagnose):
    write_dumps(Job(JOB.layout, None).hung(), "dumps")
    assert diagnose("dumps")[0].culprits == ()


def test_unusable_input_gets_its_cause(dumps, capsys, monkeypatch):
    def complaint(*paths):
        assert main(["diagnose", *paths]) == 2
        return capsys.readouterr().err

    os.mkdir("empty")
    shutil.copy(dumps[0], "dump")
    write_dumps(Job(JOB.layout, "extra", (1,)).hung(), "other")
    write_dumps(Job(JOB.layout, None).start(), "off")
    assert "nowhere: no such file or folder" in complaint("nowhere")
    assert "empty: holds no flight recorder dump" in complaint("empty")
    assert "its name holds no rank" in complaint("dump")
    assert "give one hang's dumps" in complaint("dumps", "other")
    assert "TORCH_FR_BUFFER_SIZE" in complaint("off")
    monkeypatch.setattr(diagnosing, "LARGEST_DUMP_BYTES", 1000)
    assert "it is larger than" in complaint("dumps")
