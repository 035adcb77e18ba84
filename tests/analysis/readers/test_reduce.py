import gzip
import json
import pickle
import sys

import numpy as np
import pytest

from stepwatch.analysis.diagnosis.straggler_activity import host_activity
from stepwatch.analysis.intervals import length, union
from stepwatch.analysis.readers.discovery import find_traces
from stepwatch.analysis.readers.kineto import stream
from stepwatch.analysis.readers.reader import summarize
from stepwatch.analysis.summary import RankSummary, StepSpan
from stepwatch.formats.trace import TraceMetadata
from tests.analysis.readers.traces import (
    annotation,
    essence,
    job,
    kineto_text,
    launched,
    operator,
    read,
    read_bytes,
    training,
)
from tests.support.ranks import run_python


def test_a_summary_has_the_steps_and_the_devices_time(either_size):
    summary = read(training(), {**job(), "host_name": "node7"})
    assert (summary.rank, summary.world_size, summary.host) == (1, 4, "node7")
    assert summary.steps == [StepSpan(5, 0, 1000), StepSpan(6, 1000, 2000), StepSpan(7, 2000, 3000)]
    assert summary.compute.tolist() == [[200.5, 500.5], [1200.5, 1500.5], [2200.5, 2500.5]]
    assert summary.compute_source == "kernels"
    assert length(summary.span_times("memory")[1]) == 60
    assert {span.kind for span in summary.spans} == {"host", "compute", "memory"}
    assert summary.unrecognised is None


def test_a_summary_survives_bytes_and_pickle():
    summary = read(training(), {**job(), "stepwatch": {"window": "w", "collectives": [{"id": 1}]}})
    assert summary.metadata == TraceMetadata(window="w")
    assert essence(RankSummary.from_bytes(summary.to_bytes())) == essence(summary)
    assert essence(pickle.loads(pickle.dumps(summary))) == essence(summary)


def test_a_damaged_key_of_our_metadata_costs_only_itself():
    stored = {"run_id": "r", "steps": "all", "rank": 3, "host": [], "of a later version": 1}
    summary = read(training(), {**job(), "stepwatch": stored})
    assert (summary.metadata, summary.rank) == (TraceMetadata(run_id="r", rank=3), 3)


def test_only_the_longest_events_are_kept_by_name():
    events = [annotation(f"event {n}", 1000 * n, n + 1) for n in range(900)]
    assert [span.name for span in read(events).spans] == [f"event {n}" for n in range(600, 900)]


def test_a_large_trace_without_kernels_is_read_again_for_its_operators(as_large):
    as_large()
    summary = read([operator("aten::mm", 10 * n, 4) for n in range(200)])
    assert (summary.compute_source, length(summary.compute)) == ("operators", 800)


def test_what_our_profiler_recorded_after_the_last_step_is_left_out():
    text = kineto_text(training()).replace(b"ProfilerStep#7", b"stepwatch: after the last step")
    summary = read_bytes(text)
    assert (
        [each.step for each in summary.collectives] == [s.number for s in summary.steps] == [5, 6]
    )


@pytest.mark.parametrize(
    ("stretches", "expected"),
    [
        (
            [[0, 100]],
            ("data", 0.99, "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"),
        ),
        ([[1110, 1260], [120, 250]], ("forward", 1, "my block")),
        (
            [[280, 380]],
            ("backward", 0.8, "autograd::engine::evaluate_function: MmBackward0"),
        ),
        ([[800, 900]], ("optimizer", 1, "Optimizer.step#SGD.step")),
        ([[610, 790]], ("other", 1, None)),
        ([], ("other", 0, None)),
    ],
)
def test_what_the_host_was_doing(stretches, expected):
    assert host_activity(read(training()), np.reshape(stretches, (-1, 2))) == expected


def test_an_optimizer_step_that_wraps_the_whole_step_counts_only_for_its_own_time():
    events = [
        annotation("Optimizer.step#Adam.step", 0, 100),
        annotation("DistributedDataParallel.forward", 10, 30),
        operator("autograd::engine::evaluate_function: MmBackward0", 40, 20),
        annotation("gloo:all_reduce", 55, 35, thread=201),
    ]
    summary = read(events)
    phases = {name: length(times) for name, times in summary.phases.items()}
    assert phases == {"forward": 30, "backward": 20, "optimizer": 10}
    assert summary.spans[-1].name == "Optimizer.step#Adam.step"
    assert summary.spans[-1].end - summary.spans[-1].start == 10


@pytest.mark.parametrize(
    ("events", "words"),
    [
        ([annotation("nccl:all_reduce", 0, 9)], "no GPU activity"),
        ([annotation("nccl:all_reduce", 0, 9), *launched("newKernel", 1, 5, 5)], "1 NCCL calls"),
        ([operator("c10d::allreduce_", 0, 9), annotation("ucc:all_reduce", 1, 5)], "1 collective"),
        ([operator("symm_mem::all_to_all_vdev", 0, 9), *training()], "symmetric memory"),
        ([{**each, "cat": "new_" + each["cat"]} for each in training()], "cannot read (new_"),
        ([operator("aten::mm", 0, 9)], "distributed job"),
    ],
)
def test_communication_that_is_not_recognised_is_said_so(events, words):
    assert words in read(events).unrecognised


def test_a_single_process_really_has_no_communication():
    assert read([annotation("nccl:all_reduce", 0, 9)], job(0, 1)).unrecognised is None
    assert read([operator("aten::mm", 0, 9)], {}).unrecognised is None


def test_reading_imports_neither_torch_nor_fsspec(tmp_path):
    read(training())
    code = "from stepwatch.analysis.readers.reader import *; summarize('trace.json')\n"
    code += "import sys; print(*sys.modules)"
    modules = run_python(["-c", code], cwd=tmp_path).output.split()
    assert "msgspec" in modules and not {"torch", "fsspec", "rich"} & set(modules)


def test_the_public_traces_give_the_expected_numbers(real_traces):
    for name, expected in json.loads((real_traces / "expected.json").read_text()).items():
        for path, truth in zip(find_traces(real_traces / name), expected["ranks"], strict=True):
            summary = summarize(path)
            times = np.array([(each.start, each.end) for each in summary.collectives])
            found = {
                "rank": summary.rank or 0,
                "collectives": len(summary.collectives),
                "comm_us": length(union(*times.reshape(-1, 2).T)),
                "compute_us": length(summary.compute),
            }
            for key in found.keys() & truth.keys():
                assert found[key] == pytest.approx(truth[key], abs=0.002), (path, key)
            assert summary.warnings == []


@pytest.mark.parametrize(
    "name", ["nccl-2022-window-edge", "nccl-2024", "rccl-mi300", "schema-2021"]
)
def test_skimming_a_public_trace_changes_nothing(real_traces, monkeypatch, name):
    path = real_traces / "single" / f"{name}.json.gz"
    skimmed = summarize(path)
    monkeypatch.setattr(stream, "SMALL_TRACE_BYTES", sys.maxsize)
    assert essence(summarize(path)) == essence(skimmed)


def test_a_public_trace_with_its_keys_sorted_gives_the_same(real_traces):
    path = real_traces / "single" / "nccl-2024.json.gz"
    text = json.dumps(json.loads(gzip.decompress(path.read_bytes())), sort_keys=True)
    assert essence(read_bytes(text.encode())) == essence(summarize(path))
