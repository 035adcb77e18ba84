"""One name means one figure, and nothing is shown that was not measured."""

import itertools
import random

from stepwatch import report
from stepwatch.formats.analysis import Bar, Lane, StepTimeline
from stepwatch.reports.html.timeline_rows import MOST_ROWS, timeline_chart
from tests.analysis.synthetic import data_parallel
from tests.reports.html.reading import chart_data, text_of
from tests.reports.made_up import MadeUpRun, made_up_window


def test_the_tiles_of_traces_span_the_ranks_so_that_no_saving_exceeds_them(tmp_path):
    data_parallel(2, delays={1: 60_000}).write(tmp_path)
    text = text_of(report(tmp_path))
    saving = int(text.partition("a step (")[2].partition("%")[0])
    assert saving > 70
    assert f"Exposed wait 0\N{EN DASH}{saving}% of the time, by rank" in text


def test_a_runs_tiles_leave_the_waiting_of_three_profiled_steps_out(tmp_path):
    run = MadeUpRun(tmp_path)
    run.train(10)
    run.profile(made_up_window())
    run.end()
    assert "wait" not in text_of(report(tmp_path)).partition("Step time over")[0].lower()


def test_one_trace_of_two_says_so_and_gives_no_link_a_bandwidth(tmp_path):
    data_parallel(2).write(tmp_path, ranks=[0])
    page = report(tmp_path)
    links = chart_data(page)["windows"]["0"]["links"]["modelled"]
    assert "1 of 2 ranks traced" in text_of(page)
    assert "(0 matched)" in text_of(page)
    assert "≥ " in text_of(page), "the time of an unmatched call may be waiting"
    assert links["gbps"] == [[None, None], [None, None]]
    assert {remark for *_, remark in links["remarks"]} == {"no bandwidth without a trace of rank 1"}


def test_bars_overlap_only_in_the_last_row_of_a_full_band():
    rng = random.Random(0)
    for calls in range(1, 40):
        spans = []
        for call in range(calls):
            start, wait = rng.randrange(1000), rng.randrange(1, 200)
            spans += [
                Bar("wait", str(call), start, wait),
                Bar("transfer", str(call), start + wait, 9),
            ]
        timeline = StepTimeline(step=0, duration_us=2e3, lanes=[Lane(rank=0, spans=spans)])
        [lane] = timeline_chart(timeline)["lanes"]
        assert len(lane["bars"]) == len(spans)
        assert lane["rows"] <= min(calls, MOST_ROWS)
        for one, other in itertools.combinations(lane["bars"], 2):
            (_, name, start, length, row), (_, its_name, its_start, _, its_row) = one, other
            assert row == its_row or name != its_name or MOST_ROWS - 1 in (row, its_row)
            assert row != its_row or its_start >= start + length or row == MOST_ROWS - 1
