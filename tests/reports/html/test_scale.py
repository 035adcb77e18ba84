import pytest

from stepwatch import report
from stepwatch.reports.html import render
from stepwatch.reports.html.matrices import link_matrices, wait_matrix
from tests.reports.html.reading import chart_data, text_of
from tests.reports.made_up import MadeUpRun, long_run, made_up_window


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    run = long_run(tmp_path_factory.mktemp("large"), 1024, 1_000_000, stretches=4000, windows=10)
    return report(run.folder)


def test_1024_ranks_and_a_million_steps_stay_under_5_mb(large):
    assert len(large.html.encode()) < 5_000_000
    assert "of 10 windows" in text_of(large)
    assert "ranks 0-681, 683-1023 waiting" in text_of(large)


def test_every_rank_and_step_is_still_covered(large):
    data = chart_data(large)
    assert (data["steps"]["first"], data["steps"]["last"][-1]) == (0, 1_000_000)
    assert len(data["steps"]["last"]) <= 1000
    newest = data["windows"]["9"]
    assert newest["ranks"]["rank"] == list(range(1024))
    assert newest["waits"]["rows"] == ["682", "others"]


def test_thinning_keeps_peaks_and_weighs_means(tmp_path):
    run = MadeUpRun(tmp_path)
    for at in range(2000):
        run.train(*((30, 0.1, 77.0 if at == 1001 else 0.1) if at % 2 else (10, 0.5)))
        run.pause("validation", 1)
    steps = chart_data(report(tmp_path))["steps"]
    assert set(steps["mean"]) == {0.2}
    assert steps["slowest"].count(77.0) == 1
    assert steps["top"] < 1, "one hang must not flatten the chart"
    assert len(steps["marks"]["validation"]) == 100
    assert "19 more" in steps["marks"]["validation"][0][3]


def test_shared_cells_lose_no_bytes_no_waiting_and_no_slow_link():
    window = made_up_window(ranks=1000, late=333)
    matrix = link_matrices(window)["measured"]
    assert sum(filter(None, sum(matrix["bytes"], []))) == 1000 * 4_000_000  # noqa: RUF017
    [(row, column)] = matrix["slow"]
    assert (matrix["labels"][row], matrix["gbps"][row][column]) == ("320-335", 1.0)
    *full, last = wait_matrix(window)["cells"][0]
    assert 16 * sum(full) + 8 * last == pytest.approx(window.straggler.caused_wait_us)


def test_a_page_over_the_limit_keeps_its_costliest_window(tmp_path, monkeypatch):
    gains = [10, 60, 20, 30]
    windows = [made_up_window(first_step=100 * n, saving_pct=g) for n, g in enumerate(gains)]
    MadeUpRun(tmp_path).profile(*windows)
    monkeypatch.setattr(render, "MOST_BYTES", len(report(tmp_path).html) - 1)
    assert sorted(chart_data(report(tmp_path))["windows"]) == ["1", "3"]
