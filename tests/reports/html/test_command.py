import shutil

import msgspec
import pytest

from stepwatch import InputError, analyze, report
from stepwatch._cli import main
from stepwatch.formats.probe import CollectivePoint
from tests.analysis.synthetic import data_parallel
from tests.probe.made_up import probe_result
from tests.reports.html.reading import chart_data, text_of
from tests.reports.made_up import LATER_RUN, RUN, MadeUpRun, made_up_window


@pytest.fixture
def traces(tmp_path):
    folder = tmp_path / "traces"
    folder.mkdir()
    data_parallel(world_size=4, delays={2: 5000}).write(folder)
    return folder


@pytest.fixture
def probe(tmp_path):
    result = probe_result(["node"] * 4)
    result.backend, result.links = None, []
    result.collectives = [CollectivePoint("all_reduce", 1, 5, 1.0, 0.0, 24.0, 36.0)]
    (tmp_path / "probe.json").write_bytes(msgspec.json.encode(result))
    return "probe.json"


def test_bare_traces_get_a_report_in_the_current_folder(traces, tmp_path, capsys):
    before = sorted(traces.iterdir())
    assert main(["report", str(traces)]) == 0
    headline, written = capsys.readouterr().out.splitlines()
    assert headline.startswith("Rank 2 ")
    assert written == f"wrote {tmp_path / 'report.html'}"
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == report(traces).html
    assert sorted(traces.iterdir()) == before


def test_an_analysis_file_gives_the_same_charts_as_its_traces(traces, tmp_path):
    (tmp_path / "analysis.json").write_bytes(analyze([traces]).to_json())
    assert chart_data(report("analysis.json")) == chart_data(report(sorted(traces.iterdir())))


def test_the_output_folder_of_analyze_gets_a_report(traces):
    assert main(["analyze", str(traces), "-o", "results"]) == 0
    assert chart_data(report("results")) == chart_data(report(traces))


def test_a_report_never_replaces_a_trace(traces, capsys):
    trace = next(traces.iterdir())
    before = trace.read_bytes()
    assert main(["report", str(traces), "-o", str(trace)]) == 2
    assert "is a trace" in capsys.readouterr().err
    assert trace.read_bytes() == before


def test_traces_that_a_killed_job_left_unanalysed_are_analysed(traces, tmp_path):
    run = MadeUpRun(tmp_path / "run", ranks=4)
    run.profile(made_up_window(first_step=1))
    shutil.copytree(traces, run.folder / f"traces/{RUN}-step00000005")
    shutil.copytree(traces, run.folder / f"traces/{LATER_RUN}-step00000009")
    windows = chart_data(report(run.folder))["windows"]
    assert [window["straggler"] for window in windows.values()] == [1, 2]


def test_an_unreadable_window_costs_only_a_note(tmp_path):
    run = MadeUpRun(tmp_path)
    run.end()
    (folder := tmp_path / f"traces/{RUN}-step00000005").mkdir(parents=True)
    (folder / "a.pt.trace.json.gz").write_bytes(b"\x1f\x8b")
    page = report(tmp_path)
    assert page.headline.startswith("The run finished")
    assert folder.name in text_of(page)


def test_a_probe_adds_the_machines_share_even_without_raw_traces(tmp_path, probe):
    MadeUpRun(tmp_path / "run").profile(made_up_window(groups=1))
    assert "Of the machine's" not in text_of(report("run"))
    assert "9 GB/s 25%" in text_of(report("run", probe=probe))
    assert main(["report", "run", "--probe", probe, "-o", "new/out.html"]) == 0
    assert "Of the machine" in (tmp_path / "new/out.html").read_text(encoding="utf-8")


def test_a_chosen_run_does_not_replace_the_folders_report(tmp_path, capsys):
    MadeUpRun(tmp_path).end()
    MadeUpRun(tmp_path, LATER_RUN, stage="test").end("failed")
    assert main(["report", "."]) == main(["report", ".", "--run", LATER_RUN]) == 0
    first, _, second, _ = capsys.readouterr().out.splitlines()
    assert first.startswith("The run finished")
    assert second == "The run failed"
    assert {each.name for each in tmp_path.glob("*.html")} == {
        "report.html",
        f"report-{LATER_RUN}.html",
    }


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["missing"], "missing"),
        (["empty"], "empty"),
        (["notes.txt"], "notes.txt"),
        (["nowhere://x"], "nowhere://x"),
        (["run", "--probe", "notes.txt"], "notes.txt"),
        (["run", "-o", "empty"], "empty"),
        (["run", "--run", "other"], "other"),
        (["empty", "--run", "other"], "not a run folder"),
    ],
)
def test_unusable_input_gets_one_line_and_no_file(tmp_path, capsys, arguments, named):
    MadeUpRun(tmp_path / "run").end()
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("hello")
    assert main(["report", *arguments]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert named in line
    assert list(tmp_path.rglob("*.html")) == []


def test_no_paths_is_unusable_input():
    with pytest.raises(InputError):
        report([])


def test_the_real_8_gpu_job(real_traces):
    page = report(real_traces / "dlrm-8-ranks")
    assert page.headline.startswith("Rank 7 ")
    waits = chart_data(page)["windows"]["0"]["waits"]
    assert sum(filter(None, waits["cells"][7])) == pytest.approx(35_543, rel=0.001)


def test_real_traces_that_lack_things_still_give_a_page(real_traces):
    for name in ("no-rank", "one-process-nccl", "schema-2021", "gloo-rank-34-of-300"):
        page = report(real_traces / f"single/{name}.json.gz")
        assert "Compute, transfer and wait" in text_of(page)
        assert "Exposed wait" not in text_of(page).partition("Compute, transfer")[0], (
            "it was not measured"
        )
