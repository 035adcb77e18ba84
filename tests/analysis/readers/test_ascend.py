"""Ascend profiles: a made-up job in each form that the profilers write."""

import csv
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from stepwatch._cli import main
from stepwatch.analysis.analyze import analyze
from stepwatch.analysis.readers.ascend.recording import group_id
from stepwatch.common.errors import InputError

OUTPUT = "ASCEND_PROFILER_OUTPUT"
EPOCH_US = 1_760_000_000_000_000
RANKS, GROUP = (1, 3), group_id("group_name_7")
STEPS = (4, 5, 6)
COMPUTE = {1: 2000, 3: 9000}  # Each step then has an all-reduce of 4 MB, which takes 500 us.
TIMES = ("Computing", "Overlapped", "Communication(Not Overlapped)", "Free")


def events(rank):
    """Each step's number, and the name, start and length of its kernel and of its call."""
    for at, step in enumerate(STEPS):
        start, own = EPOCH_US + 10_000 * at, COMPUTE[rank]
        call = f"hcom_allReduce__{GROUP[-3:]}_{at}_1"
        yield step, ("MatMul", start, own), (call, start + own, 9500 - own)


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def write_text(output, rank):
    calls, matrix, timeline, place = {}, {}, [], RANKS.index(rank)
    kernels = [("Step Id", "Name", "Accelerator Core", "Start Time(us)", "Duration(us)")]
    for step, kernel, call in events(rank):
        times = {"Start Timestamp(us)": call[1], "Elapse Time(ms)": call[2] / 1000}
        entries = {
            f"{call[0]}@{GROUP}": {"Communication Time Info": times},
            "Total Op Info": {"Communication Time Info": {"Elapse Time(ms)": call[2] / 1000}},
        }
        calls[f"step{step}"] = {"p2p": {}, "collective": entries}
        cell = {"Transport Type": "RDMA", "Transit Size(MB)": 4, "Transit Time(ms)": 0.4}
        cells = {f"{place}-{1 - place}": cell}
        entries = {f"allreduce-{kind}@{GROUP}": cells for kind in ("top1", "middle", "total")}
        matrix[f"step{step}"] = {"p2p": {}, "collective": entries}
        for core, (name, start, length) in (("AI_CORE", kernel), ("COMMUNICATION", call)):
            kernels.append((step, name, core, f"{start}.000\t", length))
        shown = [(f"ProfilerStep#{step}", kernel[1], 10_000), ("Computing", *kernel[1:]), call]
        shown.append(("HCCL@hcom_allReduce_", kernel[1], 20))
        sizes = {"count": 10**6, "data_type": "FP32"}
        timeline += [
            {"ph": "X", "name": name, "pid": 1, "ts": f"{ts}.000", "dur": dur, "args": sizes}
            for name, ts, dur in shown
        ]
    (output / "communication.json").write_text(json.dumps(calls))
    (output / "communication_matrix.json").write_text(json.dumps(matrix))
    (output / "trace_view.json").write_text(json.dumps(timeline))
    write_csv(output / "kernel_details.csv", kernels)
    totals = [(0, step, COMPUTE[rank], 0, 9500 - COMPUTE[rank], 0) for step in STEPS]
    write_csv(output / "step_trace_time.csv", [("Device_id", "Step", *TIMES), *totals])


def write_database(path, rank):
    place = RANKS.index(rank)
    tables = {
        "CommAnalyzerTime (hccl_op_name, group_name, start_timestamp, elapse_time, step)": [
            (name, GROUP, start, length / 1000, f"step{step}")
            for step, _, (name, start, length) in events(rank)
        ],
        "CommAnalyzerMatrix (hccl_op_name, group_name, src_rank, dst_rank, transport_type,"
        " transit_size, transit_time)": [
            ("allreduce-total", GROUP, str(place), str(1 - place), "RDMA", 4, 0.4) for _ in STEPS
        ],
        "StepTraceTime (step, computing, overlapped, communication_not_overlapped, free)": [
            (str(step), COMPUTE[rank], 0, 9500 - COMPUTE[rank], 0) for step in STEPS
        ],
    }
    with closing(sqlite3.connect(path)) as database, database:
        for table, rows in tables.items():
            database.execute(f"CREATE TABLE {table}")
            places = ", ".join("?" * len(rows[0]))
            database.executemany(f"INSERT INTO {table.split()[0]} VALUES ({places})", rows)


def write_job(keep, suffix="pt"):
    for rank in RANKS:
        output = Path(f"job/node{rank}_77_20251009123000123_ascend_{suffix}", OUTPUT)
        output.mkdir(parents=True)
        (output.parent / f"profiler_info_{rank}.json").write_text(f'{{"rank_id": "{rank}"}}')
        groups = {"group_name_7": {"group_name": "dp", "global_ranks": RANKS}}
        metadata = json.dumps({"parallel_group_info": groups})
        (output.parent / "profiler_metadata.json").write_text(metadata)
        write_text(output, rank)
        for name in ("analysis.db", "communication_analyzer.db"):
            write_database(output / name, rank)
        for file in set(output.iterdir()) - {f for each in keep for f in output.glob(each)}:
            file.unlink()
    return output


FORMS = {
    "level 1": (["*.json", "*.csv"], "pt"),
    "level 0": (["trace_view.json", "*.csv"], "pt"),
    "no timeline": (["communication*.json", "*.csv"], "ms"),
    "communication only": (["communication*.json", "step_trace_time.csv"], "pt"),
    "kernels only": (["kernel_details.csv"], "pt"),
    "database": (["analysis.db"], "pt"),
    "MindSpore's database": (["communication_analyzer.db"], "ms"),
    "text and database": (["*"], "pt"),
}


def assert_right(window):
    assert (window.device, window.steps, window.missing_ranks) == ("npu", list(STEPS), [0, 2])
    found = [
        (r.rank, r.host, r.matched, r.compute_us, r.transfer_us, r.wait_us) for r in window.ranks
    ]
    assert found == [(1, "node1", 3, 6000, 1500, 21_000), (3, "node3", 3, 27_000, 1500, 0)]
    assert [(each.description, each.ranks) for each in window.groups] == [("dp", [1, 3])]
    assert window.straggler.rank == 3 and window.duration_us <= 30_000


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_figures(form):
    write_job(*FORMS[form])
    (window,) = analyze("job").windows
    assert_right(window)
    links = [(x.source, x.target, x.bytes, x.gbps, x.transport) for x in window.links]
    if form not in ("level 0", "kernels only"):
        assert links == [(1, 3, 12e6, 10, "RDMA"), (3, 1, 12e6, 10, "RDMA")]
    assert main(["analyze", "job", "--perfetto", "timeline.json"]) == 0
    assert "hcom_allReduce__" in Path("timeline.json").read_text()


def test_any_path_into_a_profile_stands_for_all_of_it():
    write_job(["*"])
    zipped = shutil.make_archive("sent", "zip", "job")
    for path in ("job/*", f"job/*/{OUTPUT}", "job/**/trace_view.json", zipped, f"zip://::{zipped}"):
        assert_right(*analyze(path).windows)


@pytest.mark.parametrize("name", ["communication.json", "kernel_details.csv", "analysis.db"])
def test_a_damaged_file_costs_a_note_where_others_repeat_it(name):
    file = write_job(["*"]) / name
    file.write_bytes(file.read_bytes()[:150])
    (window,) = analyze("job").windows
    assert_right(window)
    assert any(f"{name} is damaged" in note for note in window.warnings)


def test_a_profile_that_was_never_parsed_says_how_to_parse_it():
    raw = Path("job/host_1_20251009123000123_ascend_pt/PROF_000001/device_0/data")
    raw.mkdir(parents=True)
    (raw / "stars_soc.data.0.slice_0").write_bytes(b"\1\2")
    with pytest.raises(InputError, match="has not been parsed yet"):
        analyze("job")


def test_the_profilers_own_database_is_never_overwritten(capsys):
    output = write_job(["*"])
    before = (output / "analysis.db").read_bytes()
    assert main(["analyze", "job", "-o", str(output), "--export", "db"]) == 2
    assert (output / "analysis.db").read_bytes() == before


@pytest.mark.parametrize("form", ["level 0", "level 1"])
def test_a_rank_without_its_list_of_groups_takes_the_others(form):
    (write_job(*FORMS[form]).parent / "profiler_metadata.json").unlink()
    assert_right(*analyze("job").windows)


def test_totals_with_an_unreadable_step_are_unknown_and_not_too_small():
    file = write_job(*FORMS["communication only"]) / "step_trace_time.csv"
    file.write_text(file.read_text().replace("0,5,", "0,#VALUE!,"))
    (window,) = analyze("job").windows
    assert window.ranks[1].compute_us is None
    assert any("the step '#VALUE!' is not a number" in note for note in window.warnings)
