import json
import re
import sqlite3
import zlib
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from stepwatch.analysis.readers.reader import summarize
from stepwatch.callbacks.profiler import run_analysis
from stepwatch.callbacks.profiler.dist_profiler import DistProfiler
from stepwatch.formats.analysis import Analysis
from tests.callbacks.profiling import analysis, events, recorded_steps, trace_paths, traces, train
from tests.support.needs import need_pinned_torch
from tests.support.ranks import run_ranks


class Job:
    def __init__(self, folder, outcomes):
        self.folder = folder
        self._outputs = [each.output for each in outcomes]

    def log(self, scenario, rank=0):
        return self._outputs[rank].split(f"=== {scenario}\n")[1].split("=== ")[0]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    outcomes = run_ranks(["-m", "tests.callbacks.profiler_ranks"], 3, cwd=folder, timeout=600)
    assert [line for each in outcomes for line in each.having("training goes on")] == []
    return Job(folder, outcomes)


def test_our_own_traces_match_exactly_also_in_subgroups(job):
    need_pinned_torch("has no flight recorder for gloo")
    windows = analysis(job.folder / "subgroups")["windows"]

    assert [window["steps"] for window in windows] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    for window in windows:
        counts = [(rank["collectives"], rank["matched"]) for rank in window["ranks"]]
        assert counts == [(6, 6), (8, 8), (6, 6)]
        assert not any(group["inferred"] for group in window["groups"])


def test_a_trace_names_its_groups_and_each_collectives_number(job):
    need_pinned_torch("has no flight recorder for gloo")
    stored = [trace["stepwatch"] for trace in traces(job.folder / "subgroups")]
    middle = next(each for each in stored if each["rank"] == 1)
    calls = Counter((call["group"], call["seq"]) for each in stored for call in each["collectives"])

    groups = [(each["name"], each["rank"], each["ranks"]) for each in middle["groups"]]
    assert groups == [("0", 1, [0, 1, 2]), ("1", 1, [0, 1]), ("2", 0, [1, 2])]
    assert len(calls) == 8 * 4
    assert all(count == (3 if group == "0" else 2) for (group, _), count in calls.items())


def test_calls_that_are_open_at_a_windows_end_crash_nothing_and_are_whole(job):
    need_pinned_torch("has no flight recorder for gloo")
    found = traces(job.folder / "open_calls")

    assert len(found) == 3 * 4
    for trace in found:
        calls = events(trace, "gloo:")
        assert Counter(each["name"] for each in calls) == dict.fromkeys(
            ["gloo:send", "gloo:recv", "gloo:all_reduce"], 2
        )
        assert all(each["args"].get("finished", True) for each in calls)
        assert [each["group"] for each in trace["stepwatch"]["collectives"]] == ["0"] * 6


@pytest.mark.parametrize(
    ("scenario", "steps", "line"),
    [
        ("open_for_steps", [[2, 3]], ""),
        ("open_past_the_end", [], "that began in it is still open"),
        ("open_into_later_windows", [[5, 6], [8, 9]], "that began in it is still open"),
        ("open_in_their_profile", [], "another profiler ran during it"),
        ("collective_joined_late", [[5, 6]], "that began in it is still open"),
        ("never_awaited", [], "calls that began in earlier windows are still open"),
    ],
)
def test_the_jobs_tensors_are_intact_however_long_a_call_stays_open(job, scenario, steps, line):
    """The job itself checks its tensors."""
    assert recorded_steps(job.folder / scenario, rank=1) == steps
    assert line in job.log(scenario, rank=1)


def test_a_call_that_was_left_open_for_steps_is_not_taken_for_a_slow_transfer(job):
    (window,) = analysis(job.folder / "open_for_steps")["windows"]
    assert [rank["collectives"] for rank in window["ranks"]] == [0, 0, 0]


def test_handles_of_finished_collectives_cost_no_trace(job):
    need_pinned_torch("has no flight recorder for gloo")
    assert recorded_steps(job.folder / "handles_are_kept") == [[2, 3]]


def test_one_ranks_checkpoint_is_in_no_ranks_step_time(job):
    (window,) = analysis(job.folder / "checkpoint_on_rank_0")["windows"]

    assert max(rank["duration_us"] for rank in window["ranks"]) < 0.5e6
    assert [rank["matched"] for rank in window["ranks"]] == [2, 2, 2]


def test_all_ranks_record_the_same_steps_for_triggers_and_slowdowns(job):
    folder = job.folder / "triggered"
    stored = [trace["stepwatch"] for trace in traces(folder)]

    assert recorded_steps(folder, 0) == recorded_steps(folder, 1) == recorded_steps(folder, 2)
    assert Counter(each["reason"] for each in stored) == {"trigger": 6, "slowdown: straggler": 3}
    promised = set(re.findall(r"will record steps (\d+)", job.log("triggered")))
    assert promised == {str(each["steps"][0]) for each in stored if each["reason"] == "trigger"}


def test_summaries_meet_without_a_shared_disk(job):
    folder = job.folder / "no_shared_disk"
    (window,) = analysis(folder)["windows"]

    assert len(trace_paths(folder)) == 1
    assert [rank["matched"] for rank in window["ranks"]] == [2, 2, 2]
    assert window["ranks"][2]["source"].startswith("memory://no_shared_disk/traces/")
    assert list(folder.glob("analysis-*.csv"))
    with closing(sqlite3.connect(folder / "analysis.db")) as database:
        assert database.execute("SELECT count(*) FROM ranks").fetchone() == (3,)


def test_traces_are_dropped_once_analysed(job):
    folder = job.folder / "dropped_traces"

    assert [path.read_text() for path in job.folder.glob("ready-*")] == ["True"] * 3
    assert len(analysis(folder)["windows"][0]["ranks"]) == 3
    assert trace_paths(folder) == []


@pytest.mark.parametrize(
    ("scenario", "rank", "line"),
    [
        ("rank_without_trace", 1, "no trace of steps 2-3 from rank 1: another profiler"),
        ("silent_rank", 2, "rank 2 delivered no summary of steps 2-3"),
    ],
)
def test_a_missing_rank_is_named_and_the_rest_are_analysed(job, scenario, rank, line):
    (window,) = analysis(job.folder / scenario)["windows"]

    assert line in job.log(scenario)
    assert window["missing_ranks"] == [rank]
    assert [each["matched"] for each in window["ranks"]] == [2, 2]


def test_the_analysis_holds_only_the_newest_windows(monkeypatch, no_faults):
    train(DistProfiler(skip_first=0, warmup=0, active=1, repeat=4, output_dir="run"), 4)
    assert [window["steps"] for window in analysis("run")["windows"]] == [[0], [1], [2], [3]]

    monkeypatch.setattr(run_analysis, "_MOST_WINDOWS", 3)
    summary = summarize(str(trace_paths("run")[0])).to_bytes()
    _, files = run_analysis.extend(
        Path("run/analysis.json").read_bytes(), [zlib.compress(summary)], ()
    )
    kept = Analysis.from_json(files["analysis.json"]).windows
    assert [window.steps for window in kept] == [[2], [3], [0]]


def test_a_rerun_into_one_folder_keeps_the_earlier_analysis(no_faults):
    for first in (0, 50):
        train(DistProfiler(skip_first=0, warmup=0, active=1, output_dir="run"), 1, first=first)

    assert json.loads(Path("run/analysis.json").read_text())["windows"][0]["steps"] == [50]
    assert analysis("run/earlier")["windows"][0]["steps"] == [0]
