import json

import fsspec
import pytest

from stepwatch.common.errors import InputError
from stepwatch.formats.run_folder import RunFolder
from stepwatch.reports.load.run_record import find_run_folder, read_run
from tests.reports.made_up import LATER_RUN, RUN, MadeUpRun, made_up_window


def full_run(folder):
    run = MadeUpRun(folder)
    run.train()
    run.stall()
    run.paces()
    run.profile(made_up_window())
    run.end()
    return run


def test_reads_every_part(tmp_path):
    full_run(tmp_path)
    record = read_run(RunFolder(tmp_path))
    assert record.run_id == RUN
    assert record.progress.state == "finished"
    assert [rank.own_seconds for rank in record.ranks] == [0.06, 0.06]
    assert record.stall_reports[0].culprits == (1,)
    assert record.analysis.windows[0].straggler.rank == 1
    assert len(record.of_kind("culprit")) == 1, "it is in rank 1's log only"
    assert record.notes == []


def test_a_log_cut_at_any_byte_gives_its_whole_lines(tmp_path):
    run = MadeUpRun(tmp_path, host="hôte")
    run.train()
    content = run.log().read_bytes().replace(b"\\u00f4", "ô".encode())
    for length in range(0, len(content), 3):
        run.log().write_bytes(kept := content[:length])
        record = read_run(RunFolder(tmp_path))
        ends_whole = kept.endswith(b"}") and kept.count(b"{") == kept.count(b"}")
        assert len(record.events) == kept.count(b"\n") + ends_whole
        assert bool(record.notes) != (ends_whole or kept[-1:] in (b"", b"\n"))


@pytest.mark.parametrize(
    "name", ["progress.json", "ranks.json", "analysis.json", f"stalls/{RUN}-1.json"]
)
@pytest.mark.parametrize("damage", [b"", b'{"format": 1, "ru', b"[]", b"\xff\x00"])
def test_a_damaged_file_costs_only_itself(tmp_path, name, damage):
    full_run(tmp_path)
    (tmp_path / name).write_bytes(damage)
    record = read_run(RunFolder(tmp_path))
    [note] = record.notes
    assert name in note
    parts = [record.progress, record.ranks, record.analysis, record.stall_reports]
    assert sum(map(bool, parts)) == 3


@pytest.mark.parametrize(
    "name", ["progress.json", "analysis.json", f"stalls/{RUN}-1.json", f"events/{RUN}/rank-0.jsonl"]
)
def test_a_newer_format_is_refused_whatever_its_shape(tmp_path, name):
    full_run(tmp_path)
    (tmp_path / name).write_text('{"format": 2, "time": "noon"}\n')
    with pytest.raises(InputError, match=f"{name}: has format 2.*upgrade stepwatch"):
        read_run(RunFolder(tmp_path))


def test_unknown_fields_and_kinds_are_passed_over(tmp_path):
    run = full_run(tmp_path)
    run.event("eclipse", depth=3)
    run.write("progress.json", **json.loads((tmp_path / "progress.json").read_text()), mood="fine")
    record = read_run(RunFolder(tmp_path))
    assert (record.progress.state, record.notes) == ("finished", [])


def test_training_is_shown_before_a_later_test_with_the_files_moved_aside(tmp_path):
    full_run(tmp_path)
    RunFolder(tmp_path, LATER_RUN).claim("progress.json")
    MadeUpRun(tmp_path, LATER_RUN, stage="test").end("failed")
    fit = read_run(RunFolder(tmp_path))
    assert (fit.run_id, fit.other_runs, fit.progress.state) == (RUN, [LATER_RUN], "finished")
    test = read_run(RunFolder(tmp_path), LATER_RUN)
    assert test.progress.state == "failed"
    assert (test.analysis, test.ranks, test.stall_reports) == (None, [], [])


@pytest.mark.parametrize("stage", ["fit", "test"])
def test_among_equals_the_newest_run_is_shown(tmp_path, stage):
    MadeUpRun(tmp_path, RUN, stage)
    MadeUpRun(tmp_path, LATER_RUN, stage)
    assert read_run(RunFolder(tmp_path)).run_id == LATER_RUN


def test_an_unknown_run_is_named_with_those_that_exist(tmp_path):
    MadeUpRun(tmp_path)
    with pytest.raises(InputError, match=f"no run 'x', only {RUN}"):
        read_run(RunFolder(tmp_path), "x")


def test_a_folder_of_run_folders_leads_to_the_one_that_trained(tmp_path):
    assert find_run_folder(tmp_path) is None
    MadeUpRun(tmp_path / LATER_RUN, LATER_RUN, "test")
    assert find_run_folder(tmp_path).location == str(tmp_path / LATER_RUN)
    MadeUpRun(tmp_path / RUN)
    assert find_run_folder(tmp_path).location == str(tmp_path / RUN)


def test_another_programs_progress_file_makes_no_run_folder(tmp_path):
    (tmp_path / "progress.json").write_text('{"loss": 0.1}')
    assert find_run_folder(tmp_path) is None


def test_a_host_without_rank_0_still_has_a_story(tmp_path):
    run = MadeUpRun(tmp_path)
    run.stall(recovers=False)
    run.log(0).unlink()
    assert [event.kind for event in read_run(RunFolder(tmp_path)).events] == ["stall", "culprit"]


def test_reads_through_an_fsspec_url(tmp_path):
    full_run(tmp_path / "run")
    memory, place = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    memory.put(str(tmp_path / "run"), place, recursive=True)
    try:
        remote = read_run(find_run_folder(f"memory:/{place}"))
    finally:
        memory.rm(place, recursive=True)
    local = read_run(RunFolder(tmp_path / "run"))
    assert (remote.events, remote.analysis) == (local.events, local.analysis)
