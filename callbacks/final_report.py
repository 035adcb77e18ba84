"""The end of a run: rank 0 writes the report, and says where the results are."""

from ..common.guard import shielded
from ..common.log import info
from ..formats.run_folder import RunFolder
from ..runtime.run.run import Member, Run

REPORT_SECONDS = 15.0
_REPORT = "report.html"


def leave_run(run: Run, member: Member) -> None:
    """Safe to call twice, and from any thread."""
    run.leave(member, lambda output: _conclude(output.folder, run.id) if run.rank == 0 else None)


def _conclude(folder: RunFolder, run_id: str) -> None:
    try:
        hint = folder.writer.call(lambda: _write_report(folder, run_id), REPORT_SECONDS)
    except TimeoutError:
        hint = f"; {_REPORT} was not ready in time, and `stepwatch report` on that folder makes it"
    if hint is not None:
        info(f"results in {folder.location}{hint}")


def _write_report(folder: RunFolder, run_id: str) -> str | None:
    """What to add to the last line, or None if there are no results."""
    from ..reports.html.render import render  # Only rank 0 pays for importing it.
    from ..reports.load.run_record import main_run, read_run, run_ids

    hint = None
    with shielded(f"writing to {folder.location}"):
        if run_id not in run_ids(folder):
            return None  # It recorded nothing, and has said why.
        hint, shown = "", main_run(folder)
        # A test run leaves the report of the training before it in place.
        if shown == run_id or not folder.exists(_REPORT):
            record = read_run(folder, shown)
            page, _ = render(record, record.analysis, record.run_id, thrifty=True)
            folder.claim(_REPORT)
            folder.write_bytes(_REPORT, page.encode())
        hint = f" (open {_REPORT})" if shown == run_id else ""
    return hint
