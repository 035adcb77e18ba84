"""The framework-free monitor, driven by Keras-style calls on a fake clock."""

import dataclasses
import json
import pickle
import threading
from pathlib import Path

import pytest

from stepwatch.callbacks import TimeMonitor
from stepwatch.callbacks.monitor import monitored_run
from tests.integrations.adapters import on_fake_clock, wait_for_our_threads_to_end
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("no_faults", "without_reports")


def batches(monitor, kind, seconds):
    for batch, each in enumerate(seconds):
        getattr(monitor, f"on_{kind}_batch_begin")(batch, None)
        monitor._clock.advance(each)
        getattr(monitor, f"on_{kind}_batch_end")(batch, None)


def train(monitor, epochs, seconds, validation=()):
    monitor.on_train_begin(None)
    for epoch in range(epochs):
        monitor.on_epoch_begin(epoch, None)
        batches(monitor, "train", seconds)
        batches(monitor, "test", validation)
        monitor.on_epoch_end(epoch, None)


def monitor_on_fake_clock(*arguments, **options):
    monitor = TimeMonitor(*arguments, **options)
    on_fake_clock(monitor)
    return monitor


def test_before_a_run_the_plan_is_known_and_no_time_is():
    monitor = TimeMonitor(2, 10, 3, 4)
    assert (monitor.total_steps, monitor.total_epochs, monitor.current_step) == (30, 2, 0)
    assert (monitor.average_step, monitor.average_epoch) == (None, None)
    assert (monitor.get_progress(), monitor.is_training, monitor.is_stalling()) == (0, False, False)


def test_training_validation_and_test_share_one_percentage():
    percents = []
    monitor = monitor_on_fake_clock(2, 4, 2, 4, update_progress_callback=percents.append)
    train(monitor, 2, [1] * 4, [1] * 2)
    assert (monitor.current_step, monitor.total_steps, monitor.current_epoch) == (12, 16, 2)
    assert monitor.is_training
    monitor.on_train_end(None)
    assert (monitor.get_progress(), monitor.is_training) == (75, False)
    batches(monitor, "test", [1] * 4)
    assert (monitor.get_progress(), monitor.progress.state) == (100, "finished")
    assert (percents[0], percents[-1]) == (0, 100)
    assert percents == sorted(percents)
    assert all(type(percent) is float for percent in percents)
    wait_for_our_threads_to_end()


def test_averages_cover_their_histories():
    monitor = monitor_on_fake_clock(9, 3, epoch_history=2, step_history=2)
    monitor.on_train_begin()
    for epoch, seconds in enumerate([[100] * 3, [1, 2, 3], [2, 3, 5]]):
        monitor.on_epoch_begin(epoch)
        batches(monitor, "train", seconds)
        monitor.on_epoch_end(epoch)
    assert (monitor.average_step, monitor.average_epoch) == (4, 8)
    monitor.on_train_end()


def test_a_steps_time_includes_its_wait_for_data():
    monitor = monitor_on_fake_clock(1, 4)
    monitor.on_train_begin()
    monitor.on_epoch_begin(0)
    for _ in range(4):
        monitor._clock.advance(3)
        batches(monitor, "train", [1])
    assert (monitor.average_step, monitor.progress.phase_seconds["data"]) == (4, 3)
    monitor.on_train_end()


def test_the_eta_follows_a_lasting_change_of_speed():
    monitor = monitor_on_fake_clock(1, 1000)
    monitor.on_train_begin()
    monitor.on_epoch_begin(0)
    batches(monitor, "train", [30] + [1] * 99)
    assert monitor.progress.eta_seconds == 900
    batches(monitor, "train", [3] * 10)
    assert monitor.progress.eta_seconds == 3 * 890
    monitor.on_train_end()


def test_without_a_plan_nothing_is_invented(log):
    monitor = monitor_on_fake_clock()
    train(monitor, 2, [1] * 5)
    progress = monitor.progress
    assert (progress.percent, progress.eta_seconds, progress.train_step) == (None, None, 10)
    monitor.on_train_end()
    assert log.having("step 5 | 1.0 s/step | ETA unknown")
    assert monitor.get_progress() == 100


def test_the_log_gets_a_first_a_periodic_and_a_last_line_and_a_summary(log):
    monitor = monitor_on_fake_clock(1, 100, log_seconds=60)
    monitor.on_train_begin()
    monitor.on_epoch_begin(0)
    batches(monitor, "train", [2] * 42)
    wait_until(lambda: log.having("42.0%") or len(log.lines) > 1)
    batches(monitor, "train", [2] * 58)
    monitor.on_train_end()
    assert log.lines[0] == "stepwatch: 5.0% | epoch 1/1 | step 5/100 | 2.0 s/step | ETA 3m10s"
    assert len(log.having("| ETA")) >= 3
    assert log.lines[-2:] == [
        "stepwatch: 100.0% | epoch 1/1 | step 100/100 | 2.0 s/step | ETA 0 s",
        "stepwatch: fit finished after 3m20s, 100% productive: forward 100%",
    ]


@pytest.mark.parametrize(
    ("seconds", "summary", "start_up"),
    [
        ([42, 22] + [2] * 18, "40% productive: warm-up 60%, forward 40%", 60),
        ([3] + [2] * 19, "100% productive: forward 100%", 0),
        ([2] * 5 + [42] + [2] * 14, "100% productive: forward 100%", 0),
    ],
)
def test_compiling_in_the_first_steps_is_no_work(log, seconds, summary, start_up):
    monitor = monitor_on_fake_clock(1, 20)
    train(monitor, 1, seconds)
    monitor.on_train_end()
    assert log.lines[-1].endswith(summary)
    assert monitor.progress.goodput.seconds["work"] == sum(seconds) - start_up


def test_a_run_can_be_ended_again_by_the_thread_that_writes_its_report(monkeypatch, log):
    monitor = monitor_on_fake_clock(1, 2)
    train(monitor, 1, [1, 1])
    closer = threading.Thread(target=monitor._run.close, args=("failed",), daemon=True)
    leave_run, came_back = monitored_run.leave_run, []

    def leave_slowly(*arguments):
        closer.start()
        closer.join(30)
        came_back.append(not closer.is_alive())
        leave_run(*arguments)

    monkeypatch.setattr(monitored_run, "leave_run", leave_slowly)
    monitor.on_train_end()
    assert (came_back, monitor.progress.state) == ([True], "finished")


def test_a_run_that_lasts_names_its_folder_once_while_it_runs(log):
    monitor = monitor_on_fake_clock(1, 100, output_dir="here")
    monitor.on_train_begin()
    monitor.on_epoch_begin(0)
    for line in ("step 40/100", "step 80/100"):
        batches(monitor, "train", [0] * 39 + [61])
        wait_until(lambda line=line: log.having(line) and log.having("run folder"))
    monitor.on_train_end()
    [said] = log.having("run folder")
    assert str(Path("here").resolve()) in said


def test_sinks_run_off_the_training_thread_and_one_that_raises_costs_a_warning(log):
    def broken(progress):
        raise OSError("down")

    got = []
    sinks = [broken, lambda progress: got.append((progress, threading.current_thread()))]
    monitor = monitor_on_fake_clock(1, 3, sinks=sinks)
    train(monitor, 1, [1] * 3)
    monitor.on_train_end()
    assert (got[0][0].percent, got[-1][0].state) == (0, "finished")
    assert threading.current_thread() not in {thread for _, thread in got}
    assert len(log.warnings) == len(log.having("OSError: down")) == 1


def test_it_adds_the_platforms_sinks(monkeypatch):
    monkeypatch.setenv("ARGO_PROGRESS_FILE", "argo")
    monitor = monitor_on_fake_clock(1, 3)
    train(monitor, 1, [1] * 3)
    monitor.on_train_end()
    assert Path("argo").read_text().split()[-1] == "100/100"


def test_progress_is_frozen_picklable_and_in_the_run_folder():
    monitor = monitor_on_fake_clock(1, 3, output_dir=Path("run"))
    train(monitor, 1, [1] * 3)
    monitor.on_train_end()
    progress = monitor.progress
    assert pickle.loads(pickle.dumps(progress)) == progress
    with pytest.raises(dataclasses.FrozenInstanceError):
        progress.percent = 0
    stored = json.loads(Path("run/progress.json").read_text())
    assert (stored["format"], stored["state"], stored["train_step"]) == (1, "finished", 3)


def test_a_run_folder_that_cannot_be_written_does_not_stop_training(log):
    Path("taken").write_text("a file")
    monitor = monitor_on_fake_clock(1, 3, output_dir="taken/run")
    train(monitor, 1, [1] * 3)
    monitor.on_train_end()
    assert monitor.get_progress() == 100
    assert len(log.warnings) == len(log.having("taken/run")) == 1
    log.lines.clear()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"num_epoch": -1}, "num_epoch must be a whole number of at least 0, not -1"),
        ({"num_train_steps": 2.5}, "num_train_steps must be a whole number.*not 2.5"),
        ({"step_history": 0}, "step_history.*at least 1, not 0"),
        ({"update_progress_callback": 3}, "must be a callable or None, not 3"),
        ({"sinks": print}, "sinks must be a list of callables.*not <built-in"),
        ({"sinks": ["argo"]}, r"not \['argo'\]"),
        ({"stall_seconds": 0}, "stall_seconds must be a number above 0, not 0"),
        ({"log_seconds": float("nan")}, "log_seconds.*not nan"),
        ({"on_stall": "kill"}, "'log', 'abort' or a callable, not 'kill'"),
        ({"output_dir": "nowhere://run"}, "output_dir must be.*not 'nowhere://run'"),
    ],
)
def test_a_wrong_argument_is_quoted(options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        TimeMonitor(**options)
