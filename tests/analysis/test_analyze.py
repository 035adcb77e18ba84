import json
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import fsspec
import psutil
import pytest

from stepwatch.analysis import workers
from stepwatch.analysis.analyze import analyze, analyze_summaries
from stepwatch.analysis.readers.reader import summarize
from stepwatch.common.errors import InputError
from stepwatch.formats.analysis import Analysis
from tests.analysis.synthetic import data_parallel
from tests.support.ranks import run_python

UNGUARDED_SCRIPT = """
import os, resource, sys, threading
os.environ["OPENBLAS_NUM_THREADS"] = "1"
print("started", flush=True)
from stepwatch import analyze
from stepwatch.analysis import workers
from stepwatch.common import cores

workers.BYTES_PER_FORK = workers.BYTES_PER_INTERPRETER = 1
cores.usable_cores = lambda: [0, 1]
if sys.argv[2] == "threads":
    threading.Thread(target=threading.Event().wait, daemon=True).start()
print("rank", analyze(sys.argv[1]).windows[0].straggler.rank)
print("children worked:", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss > 0)
print("imported:", {"torch", "lightning"} & set(sys.modules))
"""


@pytest.fixture
def paths(tmp_path):
    return data_parallel(delays={2: 9000}).write(tmp_path / "traces")


@pytest.fixture
def interpreters(monkeypatch):
    monkeypatch.setattr(workers, "_can_fork", lambda: False)
    monkeypatch.setattr(workers, "_worth_starting", lambda *_: 2)
    before = psutil.Process().children()
    yield
    assert set(psutil.Process().children()) <= set(before)


def test_the_fixed_keys_and_a_round_trip(paths):
    analysis = analyze(paths)
    plain = analysis.to_dict()
    (window,) = plain["windows"]
    assert plain["format"] == 1
    assert {"steps", "world_size", "missing_ranks", "warnings"} < set(window)
    assert window["straggler"]["caused_wait_us"] == 81_000
    assert json.loads(analysis.to_json()) == plain
    assert Analysis.from_json(analysis.to_json()) == analysis


@pytest.mark.parametrize("content", ["{", "[]", '{"format": 2, "windows": []}'])
def test_other_files_are_not_loaded_as_results(content):
    with pytest.raises(InputError, match=r"^saved\.json: "):
        Analysis.from_json(content, "saved.json")


def test_every_way_to_name_the_files_gives_one_result(paths):
    right = analyze(paths)
    assert analyze("traces") == analyze(reversed(paths)) == analyze([*paths, "traces"]) == right
    assert analyze_summaries(summarize(path) for path in reversed(paths)) == right


def test_urls(paths):
    memory = fsspec.filesystem("memory")
    memory.pipe({f"/analyzed/{path.name}": path.read_bytes() for path in paths})
    try:
        assert analyze("memory://analyzed").windows[0].straggler.rank == 2
    finally:
        memory.rm("/analyzed", recursive=True)


@pytest.mark.parametrize(
    "pool", [lambda: ThreadPoolExecutor(2), lambda: ProcessPoolExecutor(1, get_context("spawn"))]
)
def test_any_executor_serves_and_stays_open(pool, paths):
    with pool() as executor:
        assert analyze(paths, executor) == analyze(paths)
        assert executor.submit(abs, -1).result() == 1


def test_a_wrong_executor_is_quoted(paths):
    with pytest.raises(TypeError, match="Executor or None, not 4"):
        analyze(paths, 4)


def test_progress_counts_files(paths):
    seen = []
    analyze(paths, progress=lambda *counts: seen.append(counts))
    assert seen == [(done, 4) for done in range(5)]


@pytest.mark.parametrize("company", ["alone", "threads"])
def test_a_script_without_a_main_guard_runs_once(company, paths, tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    output = run_python([tmp_path / "script.py", paths[0].parent, company]).output
    assert output.splitlines() == ["started", "rank 2", "children worked: True", "imported: set()"]


def test_an_unreadable_file_is_named_and_the_rest_analysed(paths, interpreters):
    paths[0].write_bytes(b"\x1f\x8b\x08 damaged")
    analysis = analyze(paths)
    (window,), (lost,) = analysis.windows, analysis.unreadable
    assert lost.path == str(paths[0])
    assert str(paths[0]) in window.warnings[0]
    assert (window.missing_ranks, window.straggler.rank) == ([0], 2)


def read_but_die_on_rank_1(path):
    return os._exit(9) if "rank1" in os.path.basename(path) else workers.read(path)


def test_a_reader_that_dies_costs_only_its_file(paths, interpreters, monkeypatch):
    monkeypatch.setattr(workers, "read", read_but_die_on_rank_1)
    analysis = analyze(paths)
    assert [os.path.basename(each.path) for each in analysis.unreadable] == [paths[1].name]
    assert analysis.windows[0].missing_ranks == [1]


def test_an_interrupt_leaves_no_reader_behind(paths, interpreters):
    def interrupt(done, _):
        if done:
            raise KeyboardInterrupt

    before = psutil.Process().children()
    with pytest.raises(KeyboardInterrupt) as held:
        analyze(paths, progress=interrupt)
    readers = [each for each in psutil.Process().children() if each not in before]
    assert held.traceback and readers == []


def test_nothing_usable_is_an_input_error(tmp_path):
    (tmp_path / "notes.json").write_text('{"a": 1}')
    with pytest.raises(InputError, match=r"notes\.json: "):
        analyze(tmp_path / "notes.json")
    with pytest.raises(InputError, match="absent"):
        analyze(tmp_path / "absent")
