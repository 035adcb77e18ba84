"""Argo Workflows: the progress of a node, from the file that its executor polls."""

import os

from ...formats.progress import Progress
from ._errors import SinkError

FILE_VARIABLE = "ARGO_PROGRESS_FILE"


class ArgoSink:
    """Writes `N/100` to `$ARGO_PROGRESS_FILE`. Every monitor adds one where that is set."""

    def __init__(self) -> None:
        self._written: str | None = None

    def __call__(self, progress: Progress) -> None:
        path = os.environ.get(FILE_VARIABLE)
        if not path:
            raise SinkError(f"${FILE_VARIABLE} is not set: this is not an Argo Workflows pod")
        if progress.percent is None:
            return
        line = f"{int(progress.percent)}/100\n"
        if line != self._written or progress.ended:
            # Argo reads the last line, so it never sees an empty file, as it could in a rewrite.
            with open(path, "a", encoding="ascii") as file:
                file.write(line)
            self._written = line

    def __repr__(self) -> str:
        return "ArgoSink()"
