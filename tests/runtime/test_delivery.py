import threading
import time

import pytest

from stepwatch.formats.progress import Alert, Progress
from stepwatch.runtime.progress import sink_worker
from stepwatch.runtime.progress.sink_worker import PercentSink, SinkWorker, finish
from tests.support.waiting import wait_until

FINISHED = Progress(percent=100.0, state="finished")


def at(percent, **fields):
    return Progress(percent=float(percent), **fields)


class Sink:
    """Keeps what it gets. It blocks until `free` is set, and raises while it is `down`."""

    def __init__(self, blocked=False, down=False):
        self.got, self.tried, self.down = [], 0, down
        self.free = threading.Event()
        if not blocked:
            self.free.set()

    def __call__(self, progress):
        self.tried += 1
        self.free.wait()
        if self.down:
            raise ConnectionError("refused")
        self.got.append(progress.percent)


@pytest.fixture(autouse=True)
def _patient_end_and_quick_retries(monkeypatch):
    monkeypatch.setattr(sink_worker, "FINAL_WAIT_SECONDS", 60)
    monkeypatch.setattr(sink_worker, "_FIRST_RETRY_SECONDS", 0.01)


def test_a_slow_sink_gets_the_first_the_newest_and_the_last():
    sink = Sink(blocked=True)
    courier = SinkWorker(sink)
    for percent in range(50):
        courier.send(at(percent))
    sink.free.set()
    wait_until(lambda: 49 in sink.got)
    finish([courier], FINISHED)
    assert sink.got == [0, 49, 100]


def test_a_sink_that_hangs_holds_up_neither_another_nor_the_end(log, monkeypatch):
    stuck, healthy = Sink(blocked=True), Sink()
    couriers = [SinkWorker(stuck), SinkWorker(healthy)]
    for courier in couriers:
        courier.send(at(0))
    wait_until(lambda: healthy.got)
    monkeypatch.setattr(sink_worker, "FINAL_WAIT_SECONDS", 0.05)
    finish(couriers, FINISHED)
    wait_until(lambda: 100 in healthy.got)
    assert stuck.got == []
    assert log.having("sink Sink is still busy")
    stuck.free.set()


def test_an_outage_costs_one_warning_and_ends_with_the_newest_state(log):
    sink = Sink(down=True)
    courier = SinkWorker(sink)
    courier.send(at(1))
    courier.send(at(2))
    wait_until(lambda: sink.tried > 3)
    sink.down = False
    wait_until(lambda: sink.got)
    finish([courier], FINISHED)
    assert sink.got == [2, 100]
    assert len(log.warnings) == len(log.having("ConnectionError: refused")) == 1


def test_the_last_update_is_retried_a_bounded_number_of_times():
    sink = Sink(down=True)
    finish([SinkWorker(sink)], FINISHED)
    assert sink.tried == 3


def test_a_sink_that_exits_ends_nothing(log):
    def leave(progress):
        raise SystemExit(1)

    finish([SinkWorker(leave)], FINISHED)
    assert len(log.having("SystemExit")) == 1


def test_a_sinks_own_pace_delays_neither_an_alert_nor_the_end():
    sink = Sink()
    sink.min_seconds = 3600
    courier = SinkWorker(sink)
    courier.send(at(0))
    wait_until(lambda: sink.got)
    courier.send(at(1))
    time.sleep(0.05)
    assert sink.got == [0]
    courier.send(at(2, alerts=(Alert("straggler", "STRAGGLER", 2),)))
    wait_until(lambda: 2 in sink.got)
    finish([courier], FINISHED)
    assert sink.got == [0, 2, 100]


def test_the_percentage_goes_out_when_it_is_known_and_has_moved():
    got = []
    sink = PercentSink(got.append)
    for progress in (Progress(), at(0), at(0), at(5), FINISHED):
        sink(progress)
    assert got == [0, 5, 100]
