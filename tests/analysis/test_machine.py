import json

import msgspec
import pytest

from stepwatch.analysis.analyze import analyze
from stepwatch.analysis.metrics.machine import add_machine_share, load_probe, machine_gbps
from stepwatch.common.errors import InputError
from stepwatch.formats.analysis import Analysis
from stepwatch.formats.probe import CollectivePoint, LinkSpeed
from tests.analysis.synthetic import Job
from tests.probe.made_up import probe_result

POINTS = [("all_reduce", 10**5, 1.0), ("all_reduce", 10**7, 4.0), ("broadcast", 10**7, 9.0)]
PROBE = msgspec.to_builtins(
    msgspec.structs.replace(
        probe_result(["a", "b"]),
        backend="nccl",
        collectives=[CollectivePoint(op, size, 5, 1, 0, 1, gbps) for op, size, gbps in POINTS],
        links=[LinkSpeed(0, 1, False, 10**6, latency_us=10.0, gb_per_s=5.0, best_gb_per_s=6.0)],
    )
)


@pytest.fixture
def traces(tmp_path):
    job = Job(2)
    with job.step():
        job.work(1000)
        job.collective(elements=250_000, transfer=2000)
    return job.write(tmp_path / "traces")


@pytest.mark.parametrize(
    ("operation", "size", "gbps"),
    [
        ("all_reduce", 10**6, 2.0),
        ("all_reduce", 10**9, 4.0),
        ("all_reduce", 10**3, 0.01),
        ("broadcast", 10**7, 9.0),
        ("all_to_all", 10**7, 4.0),
        ("send_recv", 10**6, 5.0),
    ],
)
def test_the_machines_bandwidth_at_a_size(operation, size, gbps):
    assert machine_gbps(load_probe(PROBE), operation, size) == pytest.approx(gbps)


def test_shares_from_a_file(traces, tmp_path):
    (tmp_path / "probe.json").write_text(json.dumps(PROBE))
    (window,) = analyze(traces, probe=tmp_path / "probe.json").windows
    rows = [*window.collectives, *window.operations, *window.groups]
    assert [row.machine_pct for row in rows] == [25, 25, 25]
    assert "that is 25% of what the probe measured" in window.verdict.evidence


def test_shares_can_be_added_to_saved_results_again(traces):
    saved = Analysis.from_json(analyze(traces).to_json())
    other = {**PROBE, "world_size": 8}
    for _ in range(2):
        add_machine_share(saved, other)
    assert saved == analyze(traces, probe=other)
    assert saved.windows[0].warnings == ["the probe ran on 8 ranks and the job on 2"]


@pytest.mark.parametrize("content", [None, "{", "[]", '{"format": 1, "windows": []}'])
def test_a_file_that_is_no_probe_is_named(content, traces, tmp_path):
    if content:
        (tmp_path / "other.json").write_text(content)
    with pytest.raises(InputError, match=r"other\.json: "):
        analyze(traces, probe=tmp_path / "other.json")
