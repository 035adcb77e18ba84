"""A trace's text in chunks: from a path or an fsspec URL, plain, gzip or zstd, within limits."""

import codecs
import io
import os
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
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
BROKEN_COMPRESSION = "the compressed data is damaged; the events before the damage were used"

_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_HEAD_BYTES = 1 << 16
_LEAST_BLOCK_BYTES = 1 << 12


def is_url(path: str) -> bool:
    return "://" in path


def read_text(
    path: str, notes: Counter[str], chunk_bytes: int | None = None
) -> Generator[bytes, None, None]:
    """Yield the file's text as UTF-8 without a BOM, and count damage in `notes`."""
    too_large = f"{path}: larger than the limit of {MAX_TEXT_BYTES >> 30} GiB"
    if os.path.isfile(path) and os.path.getsize(path) > MAX_TEXT_BYTES:
        raise InputError(too_large)
    with closing(read_bytes(path, notes, chunk_bytes)) as chunks:
        total = 0
        for chunk in _as_utf8(chunks):
            total += len(chunk)
            if total > MAX_TEXT_BYTES:
                raise InputError(too_large)
            yield chunk


def read_bytes(
    path: str, notes: Counter[str], chunk_bytes: int | None = None
) -> Generator[bytes, None, None]:
    """Yield the file's content, decompressed."""
    size = chunk_bytes or CHUNK_BYTES
    with closing(_read_stored(path, size)) as stored:
        first = next(stored, b"")
        chunks = chain([first], stored)
        magic = next((each for each in _CODECS if first.startswith(each)), None)
        yield from _decompress(path, chunks, magic, size, notes) if magic else chunks


def head_of(path: str) -> bytes:
    """The start of a file's text, or nothing. A pipe is left alone, as it can be read only once."""
    if is_url(path) or os.path.isfile(path):
        with suppress(InputError), closing(read_bytes(path, Counter(), _HEAD_BYTES)) as chunks:
            return next(_as_utf8(chunks), b"")
    return b""


class ChunkFile(io.RawIOBase):
    """Chunks as a file, for the libraries that read one."""

    def __init__(self, chunks: Generator[bytes, None, None]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(filter(None, self._chunks), b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size

    def close(self) -> None:
        self._chunks.close()
        super().close()


def unreachable(path: str, error: Exception) -> InputError:
    if isinstance(error, FileNotFoundError):
        return InputError(f"{path}: no such file or folder")
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return InputError(f"{path}: cannot be read: {' '.join(cause.split())}")


def _read_stored(path: str, size: int) -> Generator[bytes, None, None]:
    try:
        with open_stored(path, _LEAST_BLOCK_BYTES if size <= _HEAD_BYTES else None) as file:
            while chunk := file.read(size):
                yield chunk
    except Exception as error:  # Each file system raises its own client's errors.
        raise unreachable(path, error) from error


@contextmanager
def open_stored(path: str, block_bytes: int | None = None) -> Iterator[Any]:
    """Without `block_bytes`, the first read of an object store's file fetches up to 50 MiB."""
    if not is_url(path):
        with open(path, "rb") as file:
            yield file
        return
    import fsspec  # Takes longer to import than a small trace takes to read.

    system, name = fsspec.core.url_to_fs(path)  # An archive is open as long as this lives.
    system.invalidate_cache(name)  # An earlier listing may hold another size.
    with system.open(name, "rb", block_size=block_bytes) as file:
        yield file


def _gzip() -> tuple[str, Any, Any]:
    return "gzip", igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP), igzip_lib.IsalError


def _zstd() -> tuple[str, Any, Any]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return "zstd", zstd.ZstdDecompressor(), zstd.ZstdError


# Each gives its name, a new decompressor, and the error that it raises.
_CODECS: dict[bytes, Callable[[], tuple[str, Any, Any]]] = {_GZIP_MAGIC: _gzip, _ZSTD_MAGIC: _zstd}


def _decompress(
    path: str, stored: Iterator[bytes], magic: bytes, size: int, notes: Counter[str]
) -> Iterator[bytes]:
    """Unlike gzip.open, give up nothing that precedes a cut, and watch the expansion."""
    codec, member, damage = _CODECS[magic]()
    read = written = 0
    while True:
        data = b""
        if member.eof:
            data = member.unused_data
            if len(data) < len(magic):
                data += next(stored, b"")
            if not data.startswith(magic):
                return
            read += len(data) - len(member.unused_data)
            _, member, _ = _CODECS[magic]()
        elif member.needs_input:
            data = next(stored, b"")
            read += len(data)
            if not data:
                notes[CUT_OFF] = 1
                return
        try:
            chunk = member.decompress(data, size)
        except damage as error:
            if not written:
                raise InputError(f"{path}: the {codec} data is damaged") from error
            notes[BROKEN_COMPRESSION] = 1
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
