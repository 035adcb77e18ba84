"""Tests skip what is not installed, and say so. Under STEPWATCH_REQUIRE_ALL=1 they fail instead."""

import importlib.util
import os
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version


def need_program(*names):
    """The path of the first of these programs that is installed."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
    return found or _missing(names[0])


def need_module(name):
    if importlib.util.find_spec(name) is None:
        _missing(name)


def need_public_data(name):
    """A folder of other people's recordings, beside the one that STEPWATCH_TRACES names.

    They are no part of the repository. Once the variable is set, a missing folder is a failure.
    """
    if not (traces := os.environ.get("STEPWATCH_TRACES")):
        pytest.skip("STEPWATCH_TRACES does not name the folder of public traces")
    folder = Path(traces) if name == "traces" else Path(traces).with_name(name)
    assert folder.is_dir(), f"{folder} is missing"
    return folder


def _missing(name):
    give_up = pytest.fail if os.environ.get("STEPWATCH_REQUIRE_ALL") == "1" else pytest.skip
    give_up(f"{name} is not installed")


def is_older(package, than):
    return Version(version(package)) < Version(than)


def need_pinned_torch(why):
    """For what the oldest torch cannot do. Versions between the two have not been run."""
    if is_older("torch", "2.13"):
        pytest.skip(f"older torch {why}")
