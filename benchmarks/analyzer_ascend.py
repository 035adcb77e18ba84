"""`stepwatch analyze` beside msprof-analyze's cluster analysis, on a real Ascend job of four ranks.

The job is ascend/pipeline-4-ranks, beside the folder that STEPWATCH_TRACES names. The peer lives in
an environment of its own, and needs no NPU:

    python -m venv msprof && msprof/bin/pip install msprof-analyze
    python -m benchmarks.analyzer_ascend msprof/bin/msprof-analyze
"""

import argparse
import json
import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.analyzer_speed import measure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("msprof_analyze", help="the peer's command")
    peer = parser.parse_args().msprof_analyze
    job = Path(os.environ.get("STEPWATCH_TRACES", "traces")).parent / "ascend/pipeline-4-ranks"
    if not job.is_dir():
        sys.exit(f"there is no {job}: set STEPWATCH_TRACES")

    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(job, Path(folder, "job"))  # The peer wants files that it owns.
        ours = measure([sys.executable, "-m", "stepwatch", "analyze", copy, "--json"])
        theirs = measure([peer, "cluster", "-d", copy, "-o", folder])
        (result,) = Path(folder).glob("cluster_analysis_output/*.db")
        with closing(sqlite3.connect(result)) as database:
            tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master")]
            totals = database.execute(
                'SELECT "index", computing, communication FROM ClusterStepTraceTime'
                " WHERE type = 'rank'"
            ).fetchall()

    (window,) = json.loads(ours[2])["windows"]
    assert len(totals) == len(window["ranks"])
    gaps = [
        abs(window["ranks"][int(rank)][key] / time - 1)
        for rank, *times in totals
        for key, time in zip(("compute_us", "comm_us"), times, strict=True)
    ]
    print(f"{'':24}{'CPU s':>8}{'wall s':>8}{'CPU against stepwatch':>24}")
    for name, (cpu, wall, _) in {"stepwatch analyze": ours, "msprof-analyze": theirs}.items():
        print(f"{name:24}{cpu:8.2f}{wall:8.2f}{cpu / ours[0]:23.1f}x")
    print(f"Compute and communication of each rank agree within {max(gaps):.4%}.")
    print(f"stepwatch says: {window['verdict']['headline']}")
    print(f"msprof-analyze writes: {', '.join(tables)}")


if __name__ == "__main__":
    main()
