"""Tests skip what is not installed, and say so. Under STEPWATCH_REQUIRE_ALL=1 they fail instead."""

import importlib.util
import os
import shutil
import sys

import pytest


def need_program(*names):
    """The path of the first of these programs that is installed."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
    return found or _missing(names[0])


def need_module(name):
    if importlib.util.find_spec(name) is None:
        _missing(name)


def _missing(name):
    give_up = pytest.fail if os.environ.get("STEPWATCH_REQUIRE_ALL") == "1" else pytest.skip
    give_up(f"{name} is not installed")
