import builtins
import errno
import os
from pathlib import Path

import pytest

from stepwatch.formats.events import FindingEvent
from stepwatch.formats.run_folder import RunFolder
from stepwatch.integrations.loop import TimeMonitor, track
from stepwatch.reports.load.run_record import read_run
from stepwatch.runtime.run import output
from stepwatch.runtime.run.output import Output


def train():
    with track(TimeMonitor(output_dir="run"), epochs=1) as run:
        for _ in run.train(range(10)):
            with run.checkpoint():
                pass
    return read_run(RunFolder("run"))


def refuse(code):
    def refused(*_):
        raise OSError(code, os.strerror(code))

    return refused


def test_a_passing_error_loses_neither_the_final_state_nor_a_line(
    monkeypatch, log, without_reports
):
    to_fail = {b'"finished"': RunFolder.write_bytes, b'"end"': Output._append}

    def failing_once(text, write):
        def faulty(*arguments):
            if text in arguments[-1] and to_fail.pop(text, None):
                refuse(errno.EIO)()
            return write(*arguments)

        return faulty

    for owner, (text, write) in zip((RunFolder, Output), list(to_fail.items()), strict=True):
        monkeypatch.setattr(owner, write.__name__, failing_once(text, write))
    record = train()
    assert (to_fail, len(log.warnings)) == ({}, 1)
    assert (record.progress.state, record.attempts[-1].ending) == ("finished", "finished")
    kinds = [event.kind for event in record.events]
    assert [kinds.count(kind) for kind in ("start", "checkpoint", "end")] == [1, 10, 1]


@pytest.mark.parametrize("deletes", [True, False])
def test_a_mounted_bucket_that_can_neither_rename_nor_append_gets_every_file(
    monkeypatch, log, deletes
):
    def open_without_appending(path, mode, **options):
        return refuse(errno.EPERM)() if "a" in mode else builtins.open(path, mode, **options)

    with monkeypatch.context() as mount:
        mount.setattr(os, "replace", refuse(errno.ENOSYS))
        mount.setattr(os, "unlink", os.unlink if deletes else refuse(errno.EPERM))
        mount.setattr(output, "open", open_without_appending, raising=False)
        record = train()
    assert (record.progress.state, record.end.state, log.warnings) == ("finished", "finished", [])
    assert record.start.stage == "fit"
    assert Path("run/report.html").exists()
    assert len(list(Path("run").rglob("*.partial"))) == (0 if deletes else 1)


def test_a_second_writer_of_a_ranks_log_overwrites_nothing_in_a_bucket(tmp_path):
    location = f"memory://{tmp_path.name}"
    for kind, first_part in (("stall", 0), ("crash", 900_000)):
        writer = Output(location, "1", 0, first_part)
        writer.record(FindingEvent(kind=kind))
        writer.flush()
    assert [event.kind for event in read_run(RunFolder(location)).events] == ["stall", "crash"]
