import pytest

import stepwatch
from stepwatch._cli import COMMANDS, main
from tests.support.ranks import run_python


def test_it_runs_as_a_module_also_beside_run_folders(tmp_path):
    (tmp_path / "stepwatch").mkdir()
    said = run_python(["-m", "stepwatch", "--version"]).output
    assert said == f"stepwatch {stepwatch.__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: stepwatch {command}")


@pytest.mark.parametrize("command", ["analyze", "report", "watch", "trigger"])
def test_a_missing_path_gets_one_line_and_status_2(command, capsys):
    assert main([command, "no\x1bwhere"]) == 2
    said = capsys.readouterr()
    assert said.out == ""
    assert said.err.count("\n") == 1
    assert r"no\x1bwhere" in said.err


def test_the_demo_refuses_a_folder_that_it_cannot_make(tmp_path, capsys):
    (tmp_path / "taken").touch()
    assert main(["demo", "--output-dir", "taken"]) == 2
    assert "taken" in capsys.readouterr().err
