"""The end of a run: the last callback to leave writes the report and says where the results are."""

from ..runtime.log import info
from ..runtime.run import Run


def close_run(run: Run) -> None:
    """Leave the run. Safe to call twice, and from any thread."""
    if run.close() and run.rank == 0:
        info(f"results in {run.folder.location}")
