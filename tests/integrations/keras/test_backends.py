from pathlib import Path

from tests.support.needs import need_module
from tests.support.ranks import ROOT, run_python


def test_the_same_tests_pass_on_jax(tmp_path):
    need_module("keras")
    need_module("jax")
    files = [Path(__file__).with_name(name) for name in ("test_monitor.py", "test_profiler.py")]
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'jax'}"]
    env = {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu", "PYTEST_ADDOPTS": ""}
    outcome = run_python(["-m", "pytest", *options, *files], env=env, cwd=ROOT, timeout=500)
    assert outcome.having("passed, 5 skipped"), outcome.output
