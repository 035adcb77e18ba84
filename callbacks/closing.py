"""The end of a run: the last callback to leave writes the report and says where the results are."""

from ..common.guard import shielded
from ..common.log import info
from ..common.ticker import Ticker
from ..runtime.run.run import Run

REPORT_SECONDS = 15.0
_REPORT = "report.html"


def close_run(run: Run) -> None:
    """Leave the run. Safe to call twice, and from any thread."""
    with shielded("closing the run"):
        if not run.close() or run.rank != 0:
            return
        # On a thread, because a disk or an object store can hang for good.
        writer = Ticker("report", REPORT_SECONDS, lambda: None, finish=lambda: _finish(run))
        writer.start()
        if not writer.stop(REPORT_SECONDS):
            info(
                f"results in {run.folder.location}; {_REPORT} was not ready after "
                f"{REPORT_SECONDS:.0f} s, and `stepwatch report` on that folder makes it"
            )


def _finish(run: Run) -> None:
    from ..reports.html.render import render  # Only rank 0 pays for importing it.
    from ..reports.load.run_record import main_run, read_run, run_ids

    folder, hint = run.folder, ""
    with shielded(f"writing to {folder.location}"):
        if run.id not in run_ids(folder):
            return  # It recorded nothing, and has said why.
        shown = main_run(folder)
        # A test run leaves the report of the training before it in place.
        if shown == run.id or not folder.exists(_REPORT):
            record = read_run(folder, shown)
            page, _ = render(record, record.analysis, record.run_id)
            folder.claim(_REPORT)
            folder.write_bytes(_REPORT, page.encode())
        hint = f" (open {_REPORT})" if shown == run.id else ""
    if folder.exists(""):
        info(f"results in {folder.location}{hint}")
