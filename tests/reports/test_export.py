import csv
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import fsspec
import pytest

from stepwatch.common.formatting import printable
from stepwatch.formats.analysis import Analysis
from stepwatch.formats.run_folder import RunFolder
from stepwatch.reports.export.analysis_files import analysis_files, store_analysis
from tests.reports.sample_analysis import AWKWARD_NAMES, sample_analysis
from tests.support.ranks import ROOT

MANUAL = (ROOT / "docs/analysis-formats.md").read_text(encoding="utf-8")


def query(sql):
    with closing(sqlite3.connect("out/analysis.db")) as database:
        return database.execute(sql).fetchall()


def table_names():
    return [name for (name,) in query("SELECT name FROM sqlite_master WHERE type = 'table'")]


def read_csv(table):
    path = Path(f"out/analysis-{table.replace('_', '-')}.csv")
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_analysis(analysis, folder, kinds):
    files = analysis_files(analysis, kinds)
    store_analysis(files, folder if isinstance(folder, RunFolder) else RunFolder(folder))
    return files


@pytest.mark.parametrize(
    ("kinds", "suffixes"),
    [
        (["text"], {".json", ".csv"}),
        (["db"], {".json", ".db"}),
        (["text", "db"], {".json", ".csv", ".db"}),
    ],
)
def test_each_kind_writes_its_files_and_the_json_is_always_there(kinds, suffixes):
    names = write_analysis(sample_analysis(), "out", kinds)
    assert sorted(names) == sorted(path.name for path in Path("out").iterdir())
    assert {Path(name).suffix for name in names} == suffixes
    assert Analysis.from_json(Path("out/analysis.json").read_bytes()) == sample_analysis()


def test_a_rerun_moves_the_earlier_files_aside_and_a_later_window_does_not():
    write_analysis(sample_analysis("first"), RunFolder("out", "one"), ["text", "db"])
    second = RunFolder("out", "two")
    for windows in (1, 2):
        write_analysis(sample_analysis("second", windows=windows), second, ["db"])
    assert query("SELECT DISTINCT window_id, host FROM ranks") == [(0, "second"), (1, "second")]
    (earlier,) = Path("out/earlier").glob("*/analysis.json")
    assert "first" in earlier.read_text()
    assert list(Path("out").glob("*.csv")) == []


def test_the_folder_may_be_a_url(tmp_path):
    write_analysis(sample_analysis(), f"memory://{tmp_path.name}", ["db"])
    with fsspec.open(f"memory://{tmp_path.name}/analysis.db") as file:
        assert file.read(15) == b"SQLite format 3"


def test_csv_and_database_hold_the_same_rows_and_unknown_is_not_zero():
    write_analysis(sample_analysis(windows=2), "out", ["text", "db"])
    for table in set(table_names()) - {"meta"}:
        rows = query(f"SELECT *, 1 FROM {table}")
        assert rows, table
        expected = [["" if cell is None else str(cell) for cell in row] for row in rows]
        assert [list(row.values()) for row in read_csv(table)] == expected
    assert query("SELECT DISTINCT bytes, clock_offset_us FROM ranks") == [(None, -5.5)]
    assert query("SELECT DISTINCT value FROM windows, json_each(windows.steps)") == [(8,), (9,)]


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_names_stay_text(name):
    write_analysis(sample_analysis(name), "out", ["text", "db"])
    assert query("SELECT DISTINCT host FROM ranks") == [(name,)]
    assert json.loads(query("SELECT metadata FROM windows")[0][0]) == {name: name}
    for table, column in [("ranks", "host"), ("operations", "group_name"), ("unreadable", "path")]:
        cell = read_csv(table)[0][column]
        assert cell in (printable(name), f"'{printable(name)}")
        assert cell.isprintable()
        assert cell.lstrip()[0] not in "=+-@"


def test_the_manual_lists_exactly_the_schema():
    write_analysis(sample_analysis(), "out", ["db"])
    sets = dict(re.findall(r"^\| \*(\w+)\* \| (.*) \|$", MANUAL, re.MULTILINE))
    listing = MANUAL.partition("| Table | One row for each")[2].partition("\n\n")[0]
    documented = {}
    for table, columns in re.findall(r"^\| `(\w+)` \|.*\| (.*) \|$", listing, re.MULTILINE):
        columns = re.sub(r"\*(\w+)\*", lambda match: sets[match[1]], columns)
        key = [] if table in ("meta", "unreadable") else ["window_id"]
        documented[table] = key + re.findall(r"`(\w+)`", columns)
    assert documented == {
        table: [column[1] for column in query(f"PRAGMA table_info({table})")]
        for table in table_names()
    }
    assert query("PRAGMA user_version") == query("SELECT format FROM meta") == [(1,)]


def test_the_manual_s_queries_give_their_answers():
    write_analysis(sample_analysis(windows=2), "out", ["db"])
    assert [query(sql) for sql in re.findall(r"```sql\n(.*?)```", MANUAL, re.DOTALL)] == [
        [(1, "plain", 80.0), (0, "plain", 0.0)],
        [(1, 4)],
        [("all_reduce", "plain", 2, 2, 2000.0, 3.0)] * 2,
        [(1, "plain", 39_000.0)] * 2,
    ]
