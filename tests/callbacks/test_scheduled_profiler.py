import copy
import gzip
import json
import os
import pickle
import re
import socket
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import torch

import stepwatch
from stepwatch.callbacks.profiler.dist_profiler import DistProfiler
from stepwatch.callbacks.profiler.scheduled_profiler import ScheduledProfiler
from stepwatch.runtime.profiling import writer
from stepwatch.runtime.pytorch import profiler_state
from tests.callbacks.profiling import (
    analysis,
    assert_only_training_was_recorded,
    begin,
    events,
    names,
    only_outside_training,
    recorded_steps,
    trace_paths,
    traces,
    train,
)
from tests.runtime.test_run import joined
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("no_faults")
AT_ONCE = {"skip_first": 0, "warmup": 0, "active": 1}


def test_the_default_window_holds_its_steps_and_no_others(log):
    alive = []
    profiler = ScheduledProfiler(metadata={"lr": np.float32(0.5), "data": Path("/d"), "q": '"\n\\'})
    train(profiler, 12, each=lambda step: alive.append(profiler_state.is_claimed()))

    (trace,), (path,) = traces("."), trace_paths(".")
    assert names(trace, "ProfilerStep") == [f"ProfilerStep#{step}" for step in (7, 8, 9)]
    assert names(trace, "work") == ["work 7", "work 8", "work 9"]
    assert [step for step, is_alive in enumerate(alive) if is_alive] == [5, 6, 7, 8, 9]
    stored = trace["stepwatch"]
    assert stored["metadata"] == {"lr": 0.5, "data": "/d", "q": '"\n\\'}
    assert (stored["format"], stored["partial"], stored["reason"]) == (1, False, "schedule")
    assert stored["versions"]["torch"] == torch.__version__
    assert stored["worker_name"] == f"{socket.gethostname()}_{os.getpid()}"
    assert (stored["settings"]["level"], stored["settings"]["active"]) == ("comm", 3)
    assert path.parent.name == stored["window"] == f"{stored['run_id']}-step00000007"
    assert re.search(rf"{os.getpid()}\.rank0\.\d{{8}}-\d{{6}}\.pt", path.name)
    (event_log,) = Path().glob("stepwatch/*/events/*/rank-0.jsonl")
    event = json.loads(event_log.read_text())
    assert (event["kind"], event["steps"]) == ("window", [7, 8, 9])
    assert event["pause_seconds"] == pytest.approx(stored["pause_seconds"], abs=1e-5) != 0
    assert log.warnings == []


def test_windows_back_to_back_are_all_written_under_the_runs_own_numbers():
    train(ScheduledProfiler(skip_first=1, warmup=0, active=2, repeat=0), 9, first=500)

    assert recorded_steps(".") == [[501, 502], [503, 504], [505, 506], [507, 508]]


def test_several_steps_at_a_time_still_give_a_trace():
    profiler = ScheduledProfiler()
    begin(profiler)
    for count in (16, 0, 16, 16):
        profiler.end_batch(count)
    profiler.end_run()

    assert recorded_steps(".") == [[16]]


def test_a_run_that_ends_in_a_later_windows_warm_up_gets_no_warning(log):
    train(ScheduledProfiler(repeat=0), 11)
    assert (recorded_steps("."), log.warnings) == ([[7, 8, 9]], [])


@pytest.mark.parametrize("steps", [3, 6, 7])
def test_a_run_shorter_than_the_schedule_gets_one_line(log, steps):
    train(ScheduledProfiler(), steps)

    assert trace_paths(".") == []
    assert log.warnings == [
        f"stepwatch: no trace of steps 7-9: the run ended at step {steps}; "
        "lower skip_first, wait or warmup"
    ]
    assert not profiler_state.is_claimed()
    assert not profiler_state.thread_is_recorded()


def test_a_partial_window_is_kept_and_labelled(log):
    train(ScheduledProfiler(), 9)

    (trace,) = traces(".")
    assert names(trace, "ProfilerStep") == ["ProfilerStep#7", "ProfilerStep#8"]
    assert trace["stepwatch"]["partial"] is True
    assert log.having("keeping steps 7-8, as partial")


def test_keep_last_deletes_only_this_runs_own_files():
    def leave_a_note(path):
        if "step00000001" in path:
            Path(path).with_name("notes.txt").write_text("mine")

    train(ScheduledProfiler(output_dir="run", **AT_ONCE), 1)
    (earlier,) = trace_paths("run")
    options = {"repeat": 0, "keep_last": 2, "on_trace_ready": leave_a_note, **AT_ONCE}
    train(ScheduledProfiler(output_dir="run", **options), 5)

    assert recorded_steps("run") == [[0], [3], [4]]
    assert earlier.exists()
    assert len(list(Path("run/traces").glob("*/notes.txt"))) == 1
    assert len(list(Path("run/traces").iterdir())) == 4


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, set()),
        ({"level": "ops"}, {"shapes"}),
        ({"level": "full"}, {"shapes", "memory", "stacks"}),
        ({"level": "full", "with_stack": False, "record_shapes": False}, {"memory"}),
    ],
)
def test_levels_and_overrides(options, expected):
    train(ScheduledProfiler(**AT_ONCE, **options), 1)

    (trace,) = traces(".")
    found = {
        "shapes": "Input Dims" in events(trace, "aten::mm")[0]["args"],
        "memory": bool(events(trace, "[memory]")),
        "stacks": any(each.get("cat") == "python_function" for each in trace["traceEvents"]),
    }
    assert {name for name, is_there in found.items() if is_there} == expected


@pytest.mark.parametrize(
    ("kind", "options", "choice"),
    [
        (ScheduledProfiler, {"with_flops": True, "record_shapes": False}, "record_shapes=True is"),
        (ScheduledProfiler, {"with_modules": True, "with_stack": False}, "with_stack=True is used"),
        (ScheduledProfiler, {"keep_traces": False}, "keep_traces=True is used"),
        (ScheduledProfiler, {"export_type": "db"}, "writes traces only"),
        (DistProfiler, {"record_shapes": False}, "sizes of collectives, so only those"),
    ],
)
def test_a_contradiction_is_settled_with_one_warning(log, kind, options, choice):
    kind(**options)

    assert len(log.warnings) == len(log.having(choice)) == 1


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("skip_first", -1, "at least 0"),
        ("wait", 1.5, "whole number"),
        ("warmup", None, "whole number"),
        ("active", 0, "at least 1"),
        ("repeat", True, "whole number"),
        ("level", "all", "'comm', 'ops', 'full'"),
        ("with_stack", "yes", "True or False"),
        ("export_type", "csv", "'text', 'db'"),
        ("export_type", [], "'text', 'db'"),
        ("worker_name", 3, "a string"),
        ("metadata", ["a"], "mapping"),
        ("metadata", {"loss": float("nan")}, "JSON"),
        ("metadata", {"f": print}, "JSON"),
        ("on_trace_ready", "print", "callable"),
        ("on_slowdown", 1, "True or False"),
        ("cooldown_seconds", -1, "at least 0"),
        ("max_events", 0, "at least 1"),
        ("keep_last", 0, "at least 1"),
        ("gather_seconds", 0, "above 0"),
        ("output_dir", "nowhere://x", "fsspec URL"),
    ],
)
def test_a_wrong_argument_is_quoted_with_what_is_allowed(name, value, allowed):
    with pytest.raises((TypeError, ValueError)) as caught:
        DistProfiler(**{name: value})

    assert all(part in str(caught.value) for part in (name, repr(value), allowed))


def test_any_worker_name_is_safe_and_the_folder_can_be_a_url(tmp_path):
    ready, name, url = [], '../../*a b"\0' + "é" * 300, f"memory://{tmp_path.name}"
    options = {"worker_name": name, "on_trace_ready": ready.append, "output_dir": url}
    train(ScheduledProfiler(**options, **AT_ONCE), 1)

    assert re.fullmatch(rf"{url}/traces/[\w-]+/a_b\.rank0\.[\d-]+\.pt\.trace\.json\.gz", *ready)
    with fsspec.open(ready[0]) as file:
        assert json.loads(gzip.decompress(file.read()))["stepwatch"]["worker_name"] == name


def test_it_pickles_and_copies_in_mid_window_and_leaves_nothing_behind(tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    before, copies = set(threading.enumerate()), []
    profiler = ScheduledProfiler(on_trace_ready=lambda path: len(path), **AT_ONCE)

    def make_copies(step):
        copies.extend([pickle.loads(pickle.dumps(profiler)), copy.deepcopy(profiler)])

    train(profiler, 2, each=make_copies)
    train(copies[0], 1, first=40)

    assert [each.on_trace_ready("abc") for each in copies] == [3] * 4
    assert recorded_steps(".") == [[0], [40]]
    assert set(threading.enumerate()) <= before
    assert list(scratch.iterdir()) == []


def test_the_monitors_checks_are_told_of_pauses_and_slow_steps():
    (run, monitor), sections, profiling = joined("trainer"), [], []
    monitor.on_section = lambda section, begins: sections.append((section.name, begins))
    train(
        ScheduledProfiler(), 16, each=lambda _: profiling.append(run.is_profiling), owner="trainer"
    )
    run.leave(monitor, lambda output: None)

    assert [step for step, told in enumerate(profiling) if told] == list(range(5, 12))
    assert len(sections) >= 8 and set(sections) == {("profiler", True), ("profiler", False)}


@pytest.mark.parametrize("counted", [True, False])
def test_a_first_step_with_too_many_events_is_not_exported(log, monkeypatch, counted):
    kept = []
    if not counted:  # Then the process's memory stands in for the count.
        monkeypatch.setattr(profiler_state, "_block_counter", lambda: None)
        memory = SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=2000 * len(kept)))
        monkeypatch.setattr(profiler_state, "psutil", SimpleNamespace(Process=lambda: memory))

    def each(step):
        kept.extend(torch.ones(1) for _ in range(30_000 if step == 0 else 0))

    train(ScheduledProfiler(skip_first=0, warmup=0, max_events=2000), 3, each=each)

    assert trace_paths(".") == []
    assert log.warnings == [
        "stepwatch: no trace of steps 0-2 on rank 0: step 0 took the window past max_events=2000"
    ]


def test_sections_are_left_out_unless_they_hold_whole_steps():
    open_sections = []

    def section(begins):
        if begins:
            open_sections.append(stepwatch.section("upload"))
            open_sections[-1].__enter__()
        else:
            open_sections.pop().__exit__(None, None, None)

    def each(step):
        if step == 1:
            section(True)
            section(True)
            section(False)
            only_outside_training(0.5)
            section(False)
        if step in (2, 3):
            section(step == 2)
        torch.ones(2).cumsum(0)

    train(DistProfiler(skip_first=0, warmup=1, active=3, level="full"), 5, each=each)

    assert_only_training_was_recorded([1, 2, 3])
    (trace,) = traces(".")
    assert len(names(trace, "aten::cumsum")) == 2
    assert not [name for name in names(trace, "") if "only_outside_training" in name]
    assert analysis(".")["windows"][0]["duration_us"] < 0.4e6


def test_a_backend_that_cannot_be_seen_is_named_once(log):
    profiler = ScheduledProfiler(**AT_ONCE)
    for _ in range(2):
        train(profiler, 2, why_no_traces="it runs on jax")

    assert log.lines == ["stepwatch: ScheduledProfiler records nothing in test: it runs on jax"]


def test_a_stuck_handler_bounds_both_the_backlog_and_the_end(log, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_WAITING", 2)
    stuck, release = threading.Event(), threading.Event()
    before = set(threading.enumerate())

    def hang(path):
        stuck.set()
        release.wait(200)

    profiler = ScheduledProfiler(repeat=0, on_trace_ready=hang, finish_seconds=0.1, **AT_ONCE)
    train(profiler, 6, each=lambda step: step == 1 and wait_until(stuck.is_set))
    release.set()
    wait_until(lambda: set(threading.enumerate()) <= before)

    assert len(log.having("no trace of step 3 on rank 0: earlier traces are still being")) == 1
    assert len(log.having("finish_seconds is over")) == 1


def test_a_torch_without_the_private_flags_is_not_profiled(log, monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_profiler_enabled")
    profiler = ScheduledProfiler(**AT_ONCE)
    begin(profiler)
    profiler.end_run()

    assert len(log.having("cannot tell if its profiler is free")) == 1
