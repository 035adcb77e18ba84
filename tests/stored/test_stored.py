"""What users stored with each release still opens whole. Never edit the stored files."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import stepwatch
from stepwatch._cli import main
from stepwatch.formats.run_folder import RunFolder
from stepwatch.reports.load.run_record import read_run
from tests.integrations.lightning.watching import Stream, Watcher
from tests.stored.make import EPOCH_STEPS, Model
from tests.support.training import quiet_trainer

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/run"))
pytestmark = pytest.mark.usefixtures("no_faults")


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request, tmp_path):
    return Path(shutil.copytree(request.param, tmp_path / "stored"))


def test_this_version_has_stored_files():
    assert stepwatch.__version__ in [path.name for path in RELEASES]


def test_every_file_of_the_run_folder_is_read(stored):
    record = read_run(RunFolder(stored / "run"))
    assert record.notes == []
    assert (record.progress.state, record.progress.train_step) == ("finished", 3 * EPOCH_STEPS)
    assert [rank.rank for rank in record.ranks] == [0, 1]
    assert [report.culprits for report in record.stall_reports] == [(1,)]
    assert record.analysis.windows[0].straggler.rank == 1
    kinds = {"start", "pace", "window", "straggler", "checkpoint", "stall", "culprit", "recovered"}
    logs = (stored / "run/events").glob("*/rank-0.jsonl")
    written = {json.loads(line)["kind"] for log in logs for line in log.read_text().splitlines()}
    assert {event.kind for event in record.events} == written >= {*kinds, "end"}
    assert (record.job is not None) == (stored / "run/job.json").exists()


def test_the_commands_open_it(stored, capsys):
    assert main(["watch", str(stored / "run"), "--once"]) == 0
    assert "FINISHED" in capsys.readouterr().out
    assert "stalled the job at step 49" in stepwatch.report(stored / "run").html


def test_its_traces_give_the_stored_figures(stored):
    (then,) = json.loads((stored / "run/analysis.json").read_text())["windows"]
    (now,) = stepwatch.analyze(stored / "run").to_dict()["windows"]
    assert set(then) <= set(now)
    for before, after in zip(then["ranks"], now["ranks"], strict=True):
        figures = {key: before[key] for key in ("matched", "comm_us", "transfer_us", "wait_us")}
        assert {key: after[key] for key in figures} == pytest.approx(figures)


def test_a_query_for_its_database_works_on_todays(stored):
    def columns(path):
        query = "SELECT t.name, c.name, c.type FROM sqlite_master t, pragma_table_info(t.name) c"
        with closing(sqlite3.connect(path)) as database:
            assert database.execute("SELECT straggler FROM windows").fetchall() == [(1,)]
            return set(database.execute(query))

    assert main(["analyze", str(stored / "run"), "--export", "db", "-o", "today"]) == 0
    assert columns(stored / "run/analysis.db") <= columns("today/analysis.db")


def test_its_checkpoint_resumes_with_the_learned_length(stored):
    watcher = Watcher(stepwatch.TimeMonitor())
    trainer = quiet_trainer(callbacks=[watcher.monitor, watcher], max_epochs=3)
    data = DataLoader(Stream(EPOCH_STEPS), batch_size=None)
    trainer.fit(Model(), data, ckpt_path=stored / "step=45.ckpt")
    assert (watcher.at_start.percent, watcher.at_start.steps) == (75, 3 * EPOCH_STEPS)
