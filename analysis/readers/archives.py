"""Unpack the traces in zip and tar files, since a compressed tar can only be read in order."""

import io
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import IO

from ...common.errors import InputError
from .ascend.layout import output_folder_of
from .source import (
    CHUNK_BYTES,
    EXPANSION_JUDGED_FROM,
    MAX_EXPANSION,
    ChunkFile,
    head_of,
    open_stored,
    read_bytes,
)

ARCHIVE_NAME = re.compile(r"\.(zip|tar|tgz|tar\.(gz|zst|xz|bz2))(::.*)?\Z", re.IGNORECASE)
_ZIP = b"PK\x03\x04"
_TAR = re.compile(rb"\xfd7zXZ\0|BZh\d1AY|.{257}ustar", re.DOTALL)
# What a trace can begin with: JSON, a byte order mark, gzip or zstd.
_MAY_BE_A_TRACE = re.compile(rb"\s*[\[{]|\xef\xbb\xbf|\xff\xfe|\xfe\xff|\x1f\x8b|\x28\xb5\x2f\xfd")


def is_archive(path: str) -> bool:
    head = head_of(path)
    return head.startswith(_ZIP) or _TAR.match(head) is not None


def unpack(path: str, folder: Path) -> str | None:
    """Write what may be a trace into `folder`. Return the damage that ended it early, if any."""
    with open_stored(path) as stored:
        most = max(EXPANSION_JUDGED_FROM, MAX_EXPANSION * stored.seek(0, os.SEEK_END))
    written = 0
    try:
        for name, member in _members(path):
            # Only the plain parts of a name are used, so that nothing lands outside the folder.
            parts = [part for part in re.split(r"[/\\:]", name) if part.strip(".")]
            target, chunk = folder.joinpath(*parts), member.read(CHUNK_BYTES)
            if not parts or not (_MAY_BE_A_TRACE.match(chunk) or output_folder_of(str(target))):
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                while chunk:
                    written += file.write(chunk)
                    if written > most:
                        limit = f"the limit of {MAX_EXPANSION} times its size"
                        raise InputError(f"{path}: expands past {limit}")
                    chunk = member.read(CHUNK_BYTES)
    except InputError:
        raise
    except Exception as error:  # noqa: BLE001 - Each format and codec has errors of its own.
        return f"could not be unpacked to its end: {error}"
    return None


def _members(path: str) -> Iterator[tuple[str, IO[bytes]]]:
    """The regular files. Links and devices are passed over."""
    import tarfile
    import zipfile

    if head_of(path).startswith(_ZIP):
        with open_stored(path) as stored, zipfile.ZipFile(stored) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir():
                    with zipped.open(entry) as file:
                        yield entry.filename, file
        return
    with (
        closing(io.BufferedReader(ChunkFile(read_bytes(path, Counter())))) as stream,
        tarfile.open(fileobj=stream, mode="r|*") as tar,
    ):
        for member in tar:
            if member.isfile() and (content := tar.extractfile(member)):
                yield member.name, content
