"""Examples that no other test runs."""

import re

from tests.integrations.adapters import only_file, run_example, windows
from tests.support.ranks import ROOT, run_python


def test_every_example_is_run_by_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    named = set(re.findall(r'"([\w.]+)"', tests))
    assert {path.name for path in (ROOT / "examples").glob("*.*")} - named == set()


def test_the_main_job_under_lightnings_own_launcher():
    outcome = run_python([ROOT / "examples" / "lightning_ddp.py"], with_store=True)

    assert outcome.having("100% done") == ["100% done"]
    assert outcome.having("| step 5/150 |") and outcome.having("VERDICT for steps 7-9 on 2 ranks")
    assert [rank["matched"] > 0 for rank in windows()[0]["ranks"]] == [True, True]
    assert only_file("report.html")
    assert not outcome.having("training goes on")


def test_keras_style_calls(capsys):
    run_example("keras_style_calls.py")
    assert capsys.readouterr().out.split()[-1] == "100.0"
