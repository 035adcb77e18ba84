"""Checks an installed copy of stepwatch against the checkout; with --demo, runs the main job."""

import json
import subprocess
import sys
from pathlib import Path

import stepwatch

NOT_INSTALLED = {"tests", "benchmarks"}

checkout, installed = Path(sys.argv[1]), Path(stepwatch.__file__).parent
assert checkout not in installed.parents, f"{installed} is the checkout, not an installed copy"

folders = sorted({path.parent.name for path in checkout.glob("*/__init__.py")} - NOT_INSTALLED)
tracked = subprocess.check_output(["git", "ls-files", *folders], cwd=checkout, text=True).split()
missing = [name for name in tracked if not (installed / name.removeprefix("api/")).is_file()]
assert tracked and not missing, f"not installed: {missing}"
print(f"all {len(tracked)} source files are installed")

if "--demo" in sys.argv:
    command = [Path(sys.executable).with_name("stepwatch"), "demo", "--output-dir", "run"]
    log = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600
    )
    print(log.stdout)
    log.check_returncode()
    for expected in ("ETA", "STALL culprit: rank 1", "RECOVERED", "STRAGGLER: rank 1, data"):
        assert expected in log.stdout, f"the demo did not say {expected!r}"
    window = json.loads(Path("run/analysis.json").read_text())["windows"][0]
    assert window["straggler"]["rank"] == 1, window["straggler"]
    assert Path("run/report.html").is_file()
