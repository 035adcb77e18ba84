"""`stepwatch report`: a run folder or traces in, one HTML file out."""

import argparse
import posixpath

from stepwatch._commands.analyze import progress_bar
from stepwatch.common.formatting import printable
from stepwatch.reports.export.target import folder_and_name
from stepwatch.reports.html import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a run folder, an analysis.json, or traces")
    add(
        "-o",
        "--output",
        metavar="FILE",
        help="default: report.html in the run folder; for bare traces, in the current folder",
    )
    add("--probe", metavar="FILE", help="compare bandwidths with a result of `stepwatch probe`")
    add("--run", dest="run_id", metavar="ID", help="one of the folder's runs, by its id")


def run(arguments: argparse.Namespace) -> int:
    if arguments.output is not None:
        folder_and_name(arguments.output)  # A bad name is refused before minutes of reading.
    with progress_bar("Reading traces") as progress:
        page = report(
            arguments.paths, probe=arguments.probe, run_id=arguments.run_id, progress=progress
        )
    # The report of a chosen run must not replace the folder's own.
    name = "report.html" if arguments.run_id is None else f"report-{arguments.run_id}.html"
    written = page.save(arguments.output or posixpath.join(page.run_folder or "", name))
    print(printable(page.headline))
    print(printable(f"wrote {written}"))
    return 0
