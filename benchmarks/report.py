"""The size of report.html and the time to write it, from a tiny run to 1,024 ranks.

    python -m benchmarks.report [--quick]

The run folders are generated. Each is closed in a fresh process, as a job would close it, so the
times include our imports. The last column is Chromium's time until every chart is drawn.
Then a sweep of short, real Lightning fits shows what they leave on the disk.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

from tests.reports.browser import chromium, open_page, wait_for_charts
from tests.reports.made_up import long_run

LIMIT_BYTES = 5_000_000
LIMIT_OF_A_FIT_BYTES = 40_000
# ranks, steps, pace events, profile windows
CASES = [(2, 40, 40, 0), (8, 10_000, 500, 1), (1024, 10**6, 2000, 1), (1024, 10**6, 2000, 50)]
CLOSE = """
import sys, time
from stepwatch.callbacks.final_report import leave_run
from stepwatch.formats.events import StartEvent
from stepwatch.runtime.run.loop import Loop
from stepwatch.runtime.run.run import Member, run_of

for _ in range(2):
    run = run_of(Loop(owner=object(), framework="benchmark"))
    run.join(member := Member())
    run.output(sys.argv[1]).record(StartEvent(stage="test"))
    run.output(sys.argv[1]).folder.remove("report.html")
    began = time.process_time()
    leave_run(run, member)
    print(time.process_time() - began)
"""
SWEEP = """
import sys
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from stepwatch import TimeMonitor

for _ in range(int(sys.argv[2])):
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    limits = dict(max_steps=20, limit_val_batches=0, accelerator="cpu")
    trainer = Trainer(callbacks=[TimeMonitor()], default_root_dir=sys.argv[1], **quiet, **limits)
    trainer.fit(BoringModel())
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one window at most, and no browser")
    quick = parser.parse_args().quick
    print("ranks      steps  windows     MB  first CPU s  again CPU s  browser s")
    sizes = []
    with chromium() if shutil.which("chromium") and not quick else nullcontext() as browser:
        for ranks, steps, stretches, windows in CASES[: 3 if quick else None]:
            with tempfile.TemporaryDirectory() as folder:
                long_run(folder, ranks, steps, stretches, windows)
                closed = subprocess.run(
                    [sys.executable, "-c", CLOSE, folder], capture_output=True, check=True
                )
                first, again = map(float, closed.stdout.split())
                page = Path(folder, "report.html")
                sizes.append(page.stat().st_size)
                drawn = f"{_seconds_to_draw(browser, page):.1f}" if browser else "-"
            print(
                f"{ranks:5,} {steps:10,} {windows:8} {sizes[-1] / 1e6:6.2f} "
                f"{first:12.2f} {again:12.2f} {drawn:>10}"
            )
    return int(max(sizes) >= LIMIT_BYTES or _sweep(10 if quick else 200) >= LIMIT_OF_A_FIT_BYTES)


def _sweep(fits: int) -> float:
    """The bytes of one fit's report."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, "-c", SWEEP, folder, str(fits)], capture_output=True, check=True
        )
        reports = [page.stat().st_size for page in Path(folder).rglob("report.html")]
        everything = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
    print(
        f"{len(reports)} fits leave {everything / 1e6:.1f} MB, {sum(reports) / 1e6:.1f} in reports"
    )
    return sum(reports) / fits


def _seconds_to_draw(browser, path) -> float:
    began = time.perf_counter()
    page, faults = open_page(browser, path)
    wait_for_charts(page)
    seconds = time.perf_counter() - began
    assert not faults, faults
    page.close()
    return seconds


if __name__ == "__main__":
    sys.exit(main())
