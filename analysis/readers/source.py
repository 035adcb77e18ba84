"""A trace's text in chunks: from a path or an fsspec URL, plain or gzip, within limits."""

import codecs
import os
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain
from typing import Any

from isal import igzip_lib

from ...common.errors import InputError

CHUNK_BYTES = 1 << 20
MAX_TEXT_BYTES = 64 << 30
# Real traces expand 10 to 40 times. The ratio is judged only once it could matter.
MAX_EXPANSION = 200
EXPANSION_JUDGED_FROM = 128 << 20

CUT_OFF = "the file is cut off; the events before the cut were used"
BROKEN_GZIP = "the gzip data is damaged; the events before the damage were used"

_GZIP_MAGIC = b"\x1f\x8b"


def is_url(path: str) -> bool:
    return "://" in path


def read_text(
    path: str, notes: Counter[str], chunk_bytes: int | None = None
) -> Generator[bytes, None, None]:
    """Yield the file's text as UTF-8 without a BOM, and count damage in `notes`."""
    size = chunk_bytes or CHUNK_BYTES
    too_large = f"{path}: larger than the limit of {MAX_TEXT_BYTES >> 30} GiB"
    if os.path.isfile(path) and os.path.getsize(path) > MAX_TEXT_BYTES:
        raise InputError(too_large)
    with closing(_read_stored(path, size)) as stored:
        first = next(stored, b"")
        chunks: Iterator[bytes] = chain([first], stored)
        if first.startswith(_GZIP_MAGIC):
            chunks = _inflate(path, chunks, size, notes)
        total = 0
        for chunk in _as_utf8(chunks):
            total += len(chunk)
            if total > MAX_TEXT_BYTES:
                raise InputError(too_large)
            yield chunk


def unreachable(path: str, error: Exception) -> InputError:
    if isinstance(error, FileNotFoundError):
        return InputError(f"{path}: no such file or folder")
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return InputError(f"{path}: cannot be read: {' '.join(cause.split())}")


def _read_stored(path: str, size: int) -> Generator[bytes, None, None]:
    try:
        with _open(path) as file:
            while chunk := file.read(size):
                yield chunk
    except Exception as error:  # Each file system raises its own client's errors.
        raise unreachable(path, error) from error


def _open(path: str) -> Any:
    if not is_url(path):
        return open(path, "rb")
    import fsspec  # Takes longer to import than a small trace takes to read.

    return fsspec.open(path, "rb", expand=False)


def _inflate(path: str, stored: Iterator[bytes], size: int, notes: Counter[str]) -> Iterator[bytes]:
    """Unlike gzip.open, give up nothing that precedes a cut, and watch the expansion."""
    member = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)
    read = written = 0
    while True:
        data = b""
        if member.eof:
            data = member.unused_data
            if len(data) < len(_GZIP_MAGIC):
                data += next(stored, b"")
            if not data.startswith(_GZIP_MAGIC):
                return
            read += len(data) - len(member.unused_data)
            member = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)
        elif member.needs_input:
            data = next(stored, b"")
            read += len(data)
            if not data:
                notes[CUT_OFF] = 1
                return
        try:
            chunk = member.decompress(data, size)
        except igzip_lib.IsalError as error:  # type: ignore[misc]
            if not written:
                raise InputError(f"{path}: the gzip data is damaged") from error
            notes[BROKEN_GZIP] = 1
            return
        written += len(chunk)
        if written > max(EXPANSION_JUDGED_FROM, MAX_EXPANSION * read):
            raise InputError(f"{path}: expands past the limit of {MAX_EXPANSION} times its size")
        if chunk:
            yield chunk


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(chunks, b"")
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # PowerShell writes this.
        texts = codecs.iterdecode(chain([first], chunks), "utf-16", errors="replace")
        return (text.encode() for text in texts)
    return chain([first.removeprefix(codecs.BOM_UTF8)], chunks)
