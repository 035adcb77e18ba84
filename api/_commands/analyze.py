"""`stepwatch analyze`: profiler traces in; a verdict, tables and exports out.

Whatever only one option needs is imported when that option is used: on small traces, imports
are most of the run time.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor
from contextlib import contextmanager

from stepwatch.common.errors import InputError
from stepwatch.common.formatting import printable
from stepwatch.common.secrets import url_without_credentials
from stepwatch.formats.analysis import Analysis

DASK_CONNECT_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="trace files, folders, archives or fsspec URLs")
    add("--json", action="store_true", help="print what analysis.json holds, and nothing else")
    add("-o", "--output", metavar="DIR", help="write analysis.json and the exports here")
    add(
        "--export",
        action="append",
        choices=["text", "db"],
        help="with --output: text is CSV files (the default), db is SQLite; may be repeated",
    )
    add("--perfetto", metavar="FILE", help="write one timeline of all ranks (.json or .json.gz)")
    add("--probe", metavar="FILE", help="compare bandwidths with a result of `stepwatch probe`")
    add("--dask", metavar="ADDRESS", help="read the traces on this Dask scheduler's workers")


def run(arguments: argparse.Namespace) -> int:
    _check_outputs(arguments)
    # The analysis does no linear algebra, and OpenBLAS's idle threads cost CPU time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from stepwatch.analysis.analyze import analyze

    with _executor(arguments.dask) as executor, progress_bar("Reading traces") as progress:
        analysis = analyze(arguments.paths, executor, progress=progress, probe=arguments.probe)
    # The files are written first, so that a pipe that closes early (`| head`) cannot lose them.
    written = _write_outputs(analysis, arguments)
    if arguments.json:
        for file in analysis.unreadable:
            _say(f"skipped {file.path}: {file.reason}")
        sys.stdout.buffer.write(analysis.to_json() + b"\n")
    else:
        from stepwatch.reports.terminal.console import Terminal
        from stepwatch.reports.terminal.tables import print_analysis

        print_analysis(Terminal(), analysis)
    sys.stdout.flush()
    for line in written:
        _say(line)
    return 0


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Refuse a bad output now, not after minutes of reading."""
    if arguments.export and arguments.output is None:
        raise InputError("--export needs --output DIR to write into")
    if arguments.output is None and arguments.perfetto is None:
        return
    from stepwatch.analysis.readers.ascend.layout import OUTPUT
    from stepwatch.reports.export.target import folder_and_name, output_folder

    if arguments.output is not None:
        if os.path.basename(os.path.abspath(arguments.output)) == OUTPUT:
            raise InputError(
                f"{arguments.output}: has the profiler's own analysis.db; name another"
            )
        output_folder(arguments.output)
    if arguments.perfetto is not None:
        folder_and_name(arguments.perfetto)


def _write_outputs(analysis: Analysis, arguments: argparse.Namespace) -> list[str]:
    written = []
    if arguments.output is not None:
        from stepwatch.formats.run_folder import RunFolder
        from stepwatch.reports.export.analysis_files import analysis_files, store_analysis

        files = analysis_files(analysis, arguments.export or ["text"])
        store_analysis(files, RunFolder(arguments.output))
        written.append(f"wrote analysis.json and {len(files) - 1} more to {arguments.output}")
    if arguments.perfetto is not None:
        from stepwatch.analysis.readers.discovery import open_traces
        from stepwatch.reports.export.perfetto import write_perfetto

        with (
            progress_bar("Merging the timeline") as progress,
            open_traces(arguments.paths) as found,
        ):
            write_perfetto(analysis, arguments.perfetto, progress, found.names)
        written.append(
            f"wrote {url_without_credentials(arguments.perfetto)}; open it at ui.perfetto.dev"
        )
    return written


def _say(line: str) -> None:
    print(f"stepwatch: {printable(line)}", file=sys.stderr)


@contextmanager
def _executor(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise InputError("--dask needs Dask: pip install 'stepwatch[dask]'") from None
    try:
        client = Client(address, timeout=DASK_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"--dask {address}: no Dask scheduler answers: {error}") from None
    with client:
        if not client.nthreads():
            _say(f"waiting for the first worker of {address}")
        try:
            # Dask must not reuse results: a file may have changed since the cluster read it.
            yield client.get_executor(pure=False)
        except (CancelledError, ImportError, KilledWorker, RuntimeError) as error:
            raise InputError(
                f"--dask {address}: the cluster failed; its scheduler and workers must stay up, "
                f"and need this version of stepwatch: {error!r:.200}"
            ) from None


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """A bar on stderr if that is a terminal, which leaves no trace when it ends."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    # No thread redraws the bar, since the readers are forked only from a process without threads.
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=True)
