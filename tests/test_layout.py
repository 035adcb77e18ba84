"""The rules of the source tree."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter

import pytest

import stepwatch
from stepwatch.callbacks import DistProfiler, TimeMonitor
from stepwatch.callbacks.loop_events import LoopEvents
from tests.support.ranks import ROOT, run_python

TOP_TO_BOTTOM = [
    "api",
    "integrations",
    "callbacks",
    "probe",
    "reports",
    "runtime",
    "analysis",
    "formats",
    "common",
]
FRAMEWORKS = {"lightning", "pytorch_lightning", "keras", "transformers", "mindspore"}
IN_EVERY_FRAMEWORK = {"TimeMonitor", "ScheduledProfiler", "DistProfiler"}
SOURCES = [path for folder in TOP_TO_BOTTOM for path in sorted((ROOT / folder).rglob("*.py"))]


def imports_of(folder):
    """(file, the imported module's parts) for each import, with relative ones made absolute."""
    for path in (ROOT / folder).rglob("*.py"):
        package = ["stepwatch", *path.relative_to(ROOT).parts[folder == "api" : -1]]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = package[: len(package) - node.level + 1] if node.level else []
                module = node.module.split(".") if node.module else []
                yield from ((path, [*base, *module, alias.name]) for alias in node.names)


@pytest.mark.parametrize("folder", TOP_TO_BOTTOM[1:])
def test_a_folder_imports_only_folders_below_it(folder):
    allowed = [["stepwatch", name] for name in TOP_TO_BOTTOM[TOP_TO_BOTTOM.index(folder) :]]
    ours = [(path, parts) for path, parts in imports_of(folder) if parts[0] == "stepwatch"]
    assert ours
    assert [(path, parts) for path, parts in ours if parts[:2] not in allowed] == []


@pytest.mark.parametrize("folder", TOP_TO_BOTTOM[2:])
def test_only_adapters_import_a_framework(folder):
    banned = FRAMEWORKS | ({"torch"} if folder in ("analysis", "reports") else set())
    assert [(path, parts) for path, parts in imports_of(folder) if parts[0] in banned] == []


def test_adapters_use_only_loop_events():
    def names(callback):
        return {*dir(callback)} - {*dir(object)}

    beyond = names(TimeMonitor()) | names(DistProfiler())
    beyond -= {name for name in names(LoopEvents) if not name.startswith("_")}
    beyond -= {name for name in beyond if name.startswith(("on_", "__"))}
    beyond |= {"tracker", "recorder", "plans", "windows"}
    used = [
        (path.relative_to(ROOT), node.lineno, node.attr)
        for path in (ROOT / "integrations").glob("*/*.py")
        if path.parent.name != "sinks"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in beyond
        if ast.unparse(node.value) not in ("args", "trainer")  # The frameworks' own objects.
    ]
    assert used == []
    internals = {"monitored_run", "profiler_run", "tracker", "recorder"}
    assert [each for each in imports_of("integrations") if internals & {*each[1]}] == []


def file_of(parts):
    """The file that an import names: a module's own, or the one that holds the imported name."""
    inside = parts[1:] if set(parts[1:2]) & set(TOP_TO_BOTTOM) else ["api", *parts[1:]]
    for path in (ROOT.joinpath(*inside), ROOT.joinpath(*inside[:-1])):
        for file in (path.with_suffix(".py"), path / "__init__.py"):
            if file in SOURCES:
                return file
    raise AssertionError(f"{'.'.join(parts)} is in no file")


def test_no_files_import_each_other_in_a_circle():
    needs = defaultdict(set)
    for folder in TOP_TO_BOTTOM:
        for path, parts in imports_of(folder):
            if parts[0] == "stepwatch":
                needs[path].add(file_of(parts))
    assert ROOT / "analysis/workers.py" in needs[ROOT / "analysis/analyze.py"]
    TopologicalSorter(needs).prepare()  # Raises CycleError, with the files of a circle.


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(str(path.relative_to(ROOT)))
    shared = {name: files for name, files in homes.items() if len(files) > 1}
    assert shared.keys() == IN_EVERY_FRAMEWORK, shared


def test_setuptools_is_told_of_every_package():
    listed = re.findall(r'^    "(stepwatch[\w.]*)",$', (ROOT / "pyproject.toml").read_text(), re.M)
    on_disk = {
        ".".join(["stepwatch", *path.relative_to(ROOT).parts[folder == "api" : -1]])
        for folder in TOP_TO_BOTTOM
        for path in (ROOT / folder).rglob("*.py")
    }
    assert set(listed) == on_disk


def test_importing_stepwatch_imports_no_framework():
    code = "import sys, stepwatch; stepwatch.analyze, stepwatch.Progress; print(*sys.modules)"
    loaded = set(run_python(["-c", code]).output.split())
    assert "stepwatch" in loaded
    assert not loaded & (FRAMEWORKS | {"torch"})


def test_every_public_name_loads_and_no_other():
    assert [getattr(stepwatch, name).__name__ for name in stepwatch.__all__] == stepwatch.__all__
    with pytest.raises(AttributeError, match="'Monitor'"):
        stepwatch.Monitor  # noqa: B018
