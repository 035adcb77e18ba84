import fsspec
import pytest

from stepwatch import report
from stepwatch._cli import main
from stepwatch.analysis.readers.discovery import find_traces
from stepwatch.formats.events import FindingEvent
from stepwatch.formats.run_folder import RunFolder
from stepwatch.integrations.loop import TimeMonitor, track
from stepwatch.reports.load.run_record import read_run
from stepwatch.runtime.run.output import Output

pytestmark = pytest.mark.usefixtures("without_reports")
TRACE = b'{"traceEvents": []}'


def train(location, start=0, fails_at=None):
    with track(TimeMonitor(output_dir=location), steps=10, start_step=start) as run:
        for step in run.train(range(start, 10)):
            if step == fails_at:
                raise KeyError("planted")


def test_a_mistyped_bucket_costs_one_warning_and_is_not_made(s3, log):
    train("s3://bukcet/run")
    (warning,) = log.warnings
    assert "writing to s3://bukcet/run failed" in warning
    assert s3.other.ls("") == ["bucket"]


def test_rights_to_one_prefix_are_enough_for_a_job_and_its_readers(s3, log, capsys):
    s3.prefix, location = "team/", "s3://bucket/team/run"
    with pytest.raises(KeyError):
        train(location, fails_at=7)
    train(location, start=5)
    assert log.having("training goes on") == []
    assert main(["watch", location, "--once"]) == 0
    assert "JOB: 2 attempts" in capsys.readouterr().out
    assert report(location).run_folder is not None


def test_a_long_log_is_not_uploaded_whole_at_each_event(s3):
    output, text = Output("s3://bucket/log", "1", 0), "x" * 10_000
    for step in range(40):
        output.record(FindingEvent(kind="slow", train_step=step, message=text))
        output.flush()
    assert max(request.sent for request in s3.requests) < 5 * len(text)
    events = read_run(RunFolder("s3://bucket/log")).events
    assert [event.train_step for event in events] == list(range(40))


def test_listings_show_what_another_process_has_added(s3):
    folder = RunFolder("s3://bucket/traces")
    for count, name in enumerate(("a.json", "b.json"), 1):
        s3.other.pipe_file(f"bucket/traces/{name}", TRACE)
        assert folder.exists(name)
        assert len(find_traces("s3://bucket/traces/*.json")) == count
        fsspec.filesystem("s3").ls("bucket/traces")  # The user's own code shares this client.
        assert len(folder.names()) == len(find_traces("s3://bucket/traces")) == count


def test_a_foreign_file_is_told_by_its_first_bytes(s3):
    s3.other.pipe({"bucket/mixed/a.json": TRACE, "bucket/mixed/weights": bytes(4_000_000)})
    s3.requests.clear()
    assert find_traces("s3://bucket/mixed") == ["s3://bucket/mixed/a.json"]
    assert sum(request.received for request in s3.requests) < 200_000
