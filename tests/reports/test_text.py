import pytest
from msgspec.structs import replace

from stepwatch.reports.terminal.text import describe_window, verdict_lines
from tests.reports.sample_analysis import AWKWARD_NAMES, sample_window


def test_the_verdict_says_who_why_what_it_cost_and_what_to_try():
    assert verdict_lines(sample_window("the loader")) == [
        "VERDICT for steps 8-9 on 2 ranks: rank 1 held the others up",
        "  why:  it was in the loader",
        "  cost: mending it saves at most 20 ms per step (40%)",
        "  try:  Add loader workers.",
        "  note: repaired the loader",
    ]


def test_an_unknown_saving_is_not_shown_as_zero():
    window = sample_window()
    window.verdict.saving_us_per_step = None
    assert not [line for line in verdict_lines(window) if "cost:" in line]


def test_the_log_gets_a_few_lines_however_much_was_found():
    window = sample_window()
    window.warnings = window.verdict.evidence = window.verdict.advice = ["more"] * 1000
    lines = verdict_lines(window)
    assert len(lines) == 11
    assert lines[-1] == "  note: 997 more notes are in analysis.json"
    assert len(verdict_lines(window, complete=True)) == 3002


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_a_name_cannot_forge_a_log_line_or_steer_a_terminal(name):
    assert all(line.isprintable() for line in verdict_lines(sample_window(name)))


def test_a_window_is_described_by_its_steps_and_the_ranks_that_are_there():
    sampled = replace(sample_window(), steps=[4], world_size=128)
    assert describe_window(sampled) == "step 4 on 2 of 128 ranks"
    alone = replace(sample_window(world_size=1), steps=[])
    assert describe_window(alone) == "the whole trace on 1 rank"
