import threading

import pytest

import stepwatch
from stepwatch.integrations.loop import TimeMonitor, track
from tests.integrations.adapters import events
from tests.support.clock import FakeClock

pytestmark = pytest.mark.usefixtures("no_faults")


def monitor_on(clock):
    monitor = TimeMonitor(output_dir="run")
    monitor._clock = clock
    return monitor


def test_sections_nest_leave_the_step_and_reach_the_summary_the_eta_and_the_report(log):
    monitor, seen = monitor_on(clock := FakeClock()), []
    with track(monitor, epochs=1) as run:
        for _ in run.train(range(10)):
            clock.advance(1)
            with stepwatch.section("upload <b>"):
                clock.advance(2)
                with stepwatch.section("data"):
                    clock.advance(4)
                seen.append(monitor.progress.phase)
            clock.advance(1)
            seen.append(monitor.progress)

    assert (seen[0], seen[1].phase) == ("upload <b>", "other")
    assert (seen[11].train_step, seen[11].step_seconds, seen[11].eta_seconds) == (5, 2, 5 * 8)
    assert log.having("sections: section data 40 s, upload <b> 20 s")
    assert {each["phase"] for each in events("section")} == {"upload <b>", "section data"}
    page = stepwatch.report("run").html
    assert "upload &lt;b&gt;" in page and "upload <b>" not in page


def test_it_ends_where_training_goes_on_inside_it_and_passes_errors_on():
    monitor = monitor_on(clock := FakeClock())
    with track(monitor) as run:
        with pytest.raises(KeyError), stepwatch.section("warm-up"):
            for _ in run.train(range(3)):
                clock.advance(1)
            raise KeyError
        assert (monitor.progress.phase, monitor.average_step) == ("epoch end", 1)


def test_it_does_nothing_outside_a_run_or_on_another_thread():
    monitor, seen = TimeMonitor(), []
    look = stepwatch.section("elsewhere")(lambda: seen.append(monitor.progress.phase))
    look()
    with track(monitor):
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        look()
    assert seen == ["setup", "setup", "elsewhere"]


def test_names_without_end_take_bounded_memory():
    with track(monitor_on(clock := FakeClock())) as run:
        for step in run.train(range(1000)):
            with stepwatch.section(f"upload {step}"):
                clock.advance(0.5)
    totals = events("end")[0]["phase_seconds"]
    assert len(totals) < 300 and sum(totals.values()) == 500


@pytest.mark.parametrize("arguments", [(3,), (" ",), ("a", 0), ("a", "5")])
def test_a_wrong_argument_is_quoted(arguments):
    with (
        pytest.raises((TypeError, ValueError), match=repr(arguments[-1])),
        stepwatch.section(*arguments),
    ):
        pass
