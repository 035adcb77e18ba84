import pytest

from stepwatch.common.formatting import printable
from stepwatch.probe.tables import print_probe
from stepwatch.reports.terminal.console import Terminal
from stepwatch.reports.terminal.tables import print_analysis
from tests.probe.made_up import probe_result
from tests.reports.sample_analysis import AWKWARD_NAMES, sample_analysis


@pytest.fixture
def shown(capsys, monkeypatch):
    """The printed lines, with single spaces between their words."""
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def show(printer, result):
        printer(Terminal(), result)
        return [" ".join(line.split()) for line in capsys.readouterr().out.split("\n")]

    return show


def test_the_verdict_comes_first_and_each_figure_is_under_its_heading(shown):
    lines = shown(print_analysis, sample_analysis())
    assert lines[0].startswith("VERDICT")
    assert "rank matched compute comm transfer wait overlap exposed idle caused" in lines
    assert "*1 2/2 50 ms 42 ms 2.0 ms 40 ms 0.0% 42 ms 8.0 ms 40 ms" in lines
    assert "operation group calls size comm transfer wait alg GB/s bus GB/s" in lines
    assert "all_reduce plain 2 4 MB 42 ms 2.0 ms - 2 3" in lines
    assert "rank 0 40 ms" in lines
    assert (
        lines[lines.index("Traffic, modelled (each row sent to the columns)") + 3] == "rank 0 9 B"
    )
    assert lines[lines.index("Bandwidth, modelled, in GB/s") + 3] == "rank 0 3"


def test_a_probe_adds_the_share_of_the_machine(shown):
    analysis = sample_analysis()
    analysis.windows[0].operations[0].machine_pct = 37.0
    assert "all_reduce plain 2 4 MB 42 ms 2.0 ms - 2 3 37%" in shown(print_analysis, analysis)


def test_a_large_job_gets_short_tables_that_keep_what_stands_out(shown):
    lines = shown(print_analysis, sample_analysis(world_size=1024))
    assert len(lines) < 120
    assert any(line.startswith("*1023 ") for line in lines)
    assert "*500 to 501 modelled 9 B 3" in lines
    assert "Showing 16 of 1,024: those that caused the most waiting." in lines


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_names_stay_text(name, shown):
    lines = shown(print_analysis, sample_analysis(name))
    lines += shown(print_probe, probe_result([name] * 2))
    assert all(line.isprintable() for line in lines)
    spelled = printable(name).strip()
    assert any(line.startswith(f"all_reduce {spelled} 2 ") for line in lines)
    assert any(line.startswith(f"0 {spelled} cpu ") for line in lines)


def test_a_healthy_probe_says_so_and_shows_a_sweep_that_ended_early(shown):
    lines = shown(print_probe, probe_result(["a", "b"]))
    assert "No rank or link stands out." in lines
    assert "2 KiB - - 100 µs 2 ±10%" in lines


def test_a_large_probe_gets_short_tables_that_keep_what_stands_out(shown):
    lines = shown(print_probe, probe_result(["a"] * 256, slow_rank=200, slow_pair=(90, 91)))
    assert len(lines) < 100
    assert "200 a cpu 1 20 (20) *10 (10)" in lines
    assert "90 to 91 inside a host *1 50 µs" in lines
    assert "Links, a sample of all pairs" in lines
    assert sum(line.startswith("SLOW: ") for line in lines) == 2
