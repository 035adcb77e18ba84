from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.needs import need_module
from tests.support.ranks import ROOT, run_python


def run_on(backend, tmp_path, *names):
    need_module("keras")
    files = [Path(__file__).with_name(name) for name in names]
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / backend}"]
    env = {"KERAS_BACKEND": backend, "JAX_PLATFORMS": "cpu", "PYTEST_ADDOPTS": ""}
    return run_python(["-m", "pytest", *options, *files], env=env, cwd=ROOT, timeout=500)


def test_the_same_tests_pass_on_jax(tmp_path):
    need_module("jax")
    outcome = run_on("jax", tmp_path, "test_monitor.py", "test_profiler.py")
    assert outcome.having("passed, 4 skipped"), outcome.output


@pytest.mark.skipif(not find_spec("tensorflow"), reason="tensorflow is in no extra, for its size")
def test_the_monitors_tests_pass_on_tensorflow(tmp_path):
    outcome = run_on("tensorflow", tmp_path, "test_monitor.py", "test_patches.py")
    assert outcome.having("passed, 6 skipped"), outcome.output
