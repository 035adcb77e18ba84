import copy
import multiprocessing
import pickle
import sqlite3
from pathlib import Path

import pytest

from stepwatch.callbacks import DistProfiler, TimeMonitor


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


class Job:
    def __init__(self):
        self.seen = []
        self.monitor = TimeMonitor(update_progress_callback=self.note)

    def note(self, percent):
        self.seen.append(percent)


def test_lambdas_and_closures_go_along(log):
    scale = 3
    monitor = TimeMonitor(
        update_progress_callback=lambda percent: percent * scale,
        sinks=[print, lambda progress: "sent"],
        on_stall=lambda report: "paged",
    )
    twin = round_trip(monitor)
    assert twin.update_progress_callback(2) == 6
    assert (twin.sinks[0], twin.sinks[1](None), twin.on_stall(None)) == (print, "sent", "paged")
    assert round_trip(DistProfiler(on_trace_ready=lambda path: path)).on_trace_ready("p") == "p"
    assert log.warnings == []


def test_a_method_stays_bound_to_the_copy_of_its_object():
    twin = round_trip(Job())
    twin.monitor.update_progress_callback(5)
    assert twin.seen == [5]


@pytest.fixture(params=["connection", "generator", "queue"])
def unpicklable(request):
    held = {
        "connection": lambda: sqlite3.connect(":memory:"),
        "generator": lambda: (each for each in range(3)),
        "queue": multiprocessing.Queue,  # Only a process that is starting can be given one.
    }[request.param]()
    return lambda value: held


def test_what_cannot_be_pickled_is_dropped_from_the_copy_only(unpicklable, log):
    monitor = TimeMonitor(update_progress_callback=unpicklable)
    assert [round_trip(monitor).update_progress_callback for _ in range(2)] == [None, None]
    assert monitor.update_progress_callback is unpicklable
    assert len(log.warnings) == len(log.having("update_progress_callback cannot be pickled")) == 1
    assert round_trip(TimeMonitor(sinks=[unpicklable, print])).sinks == (print,)


@pytest.mark.parametrize("make_copy", [copy.copy, copy.deepcopy])
def test_a_copy_shares_the_callback(unpicklable, make_copy, log):
    twin = make_copy(TimeMonitor(update_progress_callback=unpicklable, sinks=[unpicklable]))
    assert (twin.update_progress_callback, twin.sinks) == (unpicklable, (unpicklable,))
    assert log.warnings == []


def test_a_file_that_the_callback_writes_is_not_emptied():
    with open("percents.txt", "w") as file:
        print("kept", file=file, flush=True)
        twin = round_trip(TimeMonitor(update_progress_callback=lambda p: print(p, file=file)))
    assert twin.update_progress_callback is None
    assert Path("percents.txt").read_text() == "kept\n"
