"""Several windows or runs in one place stay apart."""

import gzip

import pytest

from stepwatch.analysis.analyze import analyze
from stepwatch.analysis.group_traces import split_windows
from stepwatch.analysis.summary import RankSummary, StepSpan
from stepwatch.formats.trace import TraceMetadata
from tests.analysis.synthetic import data_parallel


def trace(path, rank, at_s=0.0, steps=(5, 6), **fields):
    return RankSummary(
        path=path,
        rank=rank,
        origin_ns=round(at_s * 1e9),
        duration=1e6,
        steps=[StepSpan(number, 0.0, 1.0) for number in steps],
        **{"world_size": 3, **fields},
    )


def run(name, at_s=0.0, ranks=(0, 1, 2), skew=0.0, **fields):
    return [trace(f"{name}{rank}", rank, at_s + skew * rank, **fields) for rank in ranks]


@pytest.mark.parametrize(
    "runs",
    [
        pytest.param([run("a"), run("b", 0.5, steps=(7, 8))], id="other steps"),
        pytest.param([run("a"), run("b", 60)], id="a rerun"),
        pytest.param([run("a", skew=3600), run("b", 60, skew=3600)], id="skew beyond the gap"),
        pytest.param([run("a", skew=5), run("b", 60, (0, 2), skew=5)], id="skew and a lost rank"),
        pytest.param([run("a", 0, (0, 1)), run("b", 9, (1, 2)), run("c", 20, (0, 2))], id="gaps"),
        pytest.param([run("a", 0, (0,)), run("b", 1, (1,), world_size=2)], id="other world size"),
        pytest.param([run("a", 0, (0,)), run("b", 4e7, (1,))], id="a year later"),
        pytest.param([run("x/a"), run("y/b", 0.1, skew=-0.11)], id="concurrent, in two folders"),
        pytest.param([run("a", steps=()), run("b", 60, steps=())], id="no step markers"),
        pytest.param(
            [run("x/a", 0, (0, 1), host="h"), run("y/b", 60, (2,), host="h")], id="one host in turn"
        ),
        pytest.param(
            [run(n, 0, (at,), metadata=TraceMetadata(run_id=n)) for at, n in enumerate("ab")],
            id="run ids",
        ),
        pytest.param(
            [
                [trace(f"host{r}/{name}", r, at) for r in range(3)]
                for name, at in (("a", 0), ("b", 9))
            ],
            id="a folder for each host",
        ),
        pytest.param([[*run("a", 0, (0, 1)), trace("cut", 2, steps=())]], id="cut before markers"),
    ],
)
def test_runs_are_told_apart(runs):
    windows = split_windows(each for traces in reversed(runs) for each in traces)
    assert [[each.path for each in w] for w in windows] == [[each.path for each in r] for r in runs]


def test_traces_without_a_rank_take_the_free_ones():
    (window,) = split_windows([trace("b", None), trace("a", 0), trace("c", None, 0.1)])
    assert [(each.path, each.rank) for each in window] == [("a", 0), ("b", 1), ("c", 2)]
    assert window[1].warnings == ["names no rank, and is taken as rank 1"]


def test_each_window_has_its_own_straggler(tmp_path):
    data_parallel(delays={1: 9000}).write(tmp_path, name="z")
    data_parallel(delays={2: 9000}, first_step=50).write(tmp_path, name="y", started_s=10)
    data_parallel(delays={3: 9000}).write(tmp_path, name="x", started_s=500)
    found = [(each.steps[0], each.straggler.rank) for each in analyze(tmp_path).windows]
    assert found == [(5, 1), (50, 2), (5, 3)]


def test_a_compressed_copy_is_no_second_run(tmp_path):
    path = data_parallel(2).write(tmp_path)[0]
    (tmp_path / "kept.json.gz").write_bytes(gzip.compress(path.read_bytes()))
    (window,) = analyze(tmp_path).windows
    assert len(window.ranks) == 2
    assert "passed over its copy" in window.warnings[0]
