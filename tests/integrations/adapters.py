"""What the tests of the Keras, Hugging Face and loop adapters share."""

import json
import runpy
import threading
from contextlib import ExitStack
from pathlib import Path

from stepwatch.integrations._patching import apply_patches
from tests.support.clock import FakeClock
from tests.support.ranks import ROOT
from tests.support.waiting import wait_until


def on_fake_clock(monitor):
    monitor._clock = FakeClock()
    return monitor._clock


def run_example(name):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def only_file(pattern, folder="."):
    (path,) = Path(folder).rglob(pattern)
    return path


def events(kind, folder="."):
    lines = only_file("rank-0.jsonl", folder).read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["kind"] == kind]


def windows(folder="."):
    return json.loads(only_file("analysis.json", folder).read_text())["windows"]


def wait_for_our_threads_to_end():
    wait_until(lambda: not any(each.name.startswith("stepwatch") for each in threading.enumerate()))


def missing_rows(table, callback, root, **other_roots):
    """The paths of a table of patches that cannot be applied. `other_roots` go by its keys."""
    with ExitStack() as undo:
        return [
            patch.path
            for key, patches in table.items()
            for patch in patches
            if not apply_patches(undo, callback, other_roots.get(key, root), [patch])
        ]
