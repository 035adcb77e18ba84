"""A run's folder, local or behind an fsspec URL. Files appear in it whole or not at all."""

import errno
import os
import posixpath
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import fsspec
import msgspec
from fsspec.implementations.local import make_path_posix

from ..common.secrets import url_without_credentials
from ..common.worker import Worker
from .version import FORMAT

_Result = TypeVar("_Result")
ANSWER_SECONDS = 10.0
UNSUPPORTED = (
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.EPERM,
    errno.EXDEV,
    errno.EINVAL,
)
"""How a mounted bucket refuses to rename a file, or to append to one."""
_SLOWEST_BYTES_A_SECOND = 1e6
_MOST_INDENTED_BYTES = 200_000  # No one reads a larger file by eye, and indenting copies it.


class RunFolder:
    """Names are relative and use forward slashes. Nothing is reached before the first call.

    With a `run_id` it belongs to a running job. Its calls then run on a thread of their own, and
    raise TimeoutError where a dead mount would block them.
    """

    def __init__(self, location: str | os.PathLike[str], run_id: str | None = None) -> None:
        given = os.fspath(location)
        protocol, path = fsspec.core.split_protocol(given)
        self.is_local = protocol in (None, "file", "local")
        self._address: str = (make_path_posix(path) if self.is_local else given).rstrip("/") or "/"
        self.location = url_without_credentials(self._address)
        self.writer = Worker("files")
        self._run_id = run_id
        self._opened: tuple[Any, str] | None = None
        self._claimed: set[str] = set()
        self._renames = self.is_local

    @property
    def fs(self) -> Any:
        return self._connected()[0]

    @property
    def root(self) -> str:
        return self._address if self.is_local else self._connected()[1]

    def _connected(self) -> tuple[Any, str]:
        # On the shared instance, our writes would join the transaction of a Lightning checkpoint.
        self._opened = self._opened or fsspec.core.url_to_fs(
            self._address, skip_instance_cache=True
        )
        return self._opened

    def path(self, name: str) -> str:
        """The name as `self.fs` takes it; an absolute path where the folder is local."""
        return posixpath.join(self.root, name)

    def url(self, name: str) -> str:
        """The name as it is shown and stored: without credentials."""
        return posixpath.join(self.location, name)

    def address(self, name: str) -> str:
        """The name as fsspec can open it. It may hold credentials, so never show or store it."""
        return posixpath.join(self._address, name)

    def exists(self, name: str) -> bool:
        try:
            return bool(self._bounded(lambda: self._fresh().exists(self.path(name))))
        except PermissionError:  # With rights to one prefix, S3 says so of every missing key.
            folder, last = posixpath.split(name)
            return last in self.names(folder) if name else bool(self.names())

    def names(self, folder: str = "") -> list[str]:
        """What a subfolder holds, sorted, without unfinished files. A missing one holds nothing."""
        found = (posixpath.basename(path.rstrip("/")) for path in self._list(folder, False))
        return sorted(name for name in found if not name.endswith(".partial"))

    def sizes(self, folder: str) -> dict[str, int]:
        return {posixpath.basename(each["name"]): each["size"] for each in self._list(folder, True)}

    def read_bytes(self, name: str) -> bytes:
        try:
            return bytes(self._bounded(lambda: self.fs.cat_file(self.path(name))))
        except PermissionError:
            if self.is_local or self.exists(name):
                raise
            raise FileNotFoundError(self.url(name)) from None

    def write_bytes(self, name: str, data: bytes) -> None:
        self._bounded(
            lambda: self._place(name, lambda path: self.fs.pipe_file(path, data)), len(data)
        )

    def write_json(self, name: str, content: Mapping[str, Any] | msgspec.Struct) -> None:
        """Write one of our own formats, which all carry the format's number."""
        fields = content if isinstance(content, Mapping) else msgspec.structs.asdict(content)
        encoded = msgspec.json.encode({"format": FORMAT, **fields})
        if len(encoded) < _MOST_INDENTED_BYTES:
            encoded = msgspec.json.format(encoded, indent=1) + b"\n"
        self.write_bytes(name, encoded)

    def put_file(self, name: str, local_path: str | os.PathLike[str]) -> None:
        """A long upload gets a thread of its own, so that it delays no heartbeat."""
        self.exists("")  # A folder that is known not to answer raises here at once.
        self._bounded(
            lambda: self._place(name, lambda path: self.fs.put_file(os.fspath(local_path), path)),
            os.path.getsize(local_path),
            Worker("upload"),
        )

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._bounded(lambda: self.fs.rm_file(self.path(name)))

    def remove_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            if self.is_local:
                self._bounded(lambda: os.rmdir(self.path(folder)))

    def claim(self, name: str) -> None:
        """Call before writing a name that every run uses: an earlier run's file is kept aside."""
        if self._run_id is None or name in self._claimed:
            return
        if self.exists(name):
            # As a copy, since a bucket may allow neither renaming nor deleting.
            self.write_bytes(f"earlier/before-{self._run_id}/{name}", self.read_bytes(name))
        self._claimed.add(name)

    def _bounded(
        self, call: Callable[[], _Result], size: int = 0, worker: Worker | None = None
    ) -> _Result:
        if self._run_id is None:
            return call()
        if self.writer.is_stuck and not self.writer.is_this_thread:
            raise TimeoutError(f"no answer within {ANSWER_SECONDS:.0f} s")
        return (worker or self.writer).call(call, ANSWER_SECONDS + size / _SLOWEST_BYTES_A_SECOND)

    def _list(self, folder: str, detail: bool) -> Any:
        try:
            return self._bounded(lambda: self._fresh().ls(self.path(folder), detail=detail))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _fresh(self) -> Any:
        self.fs.invalidate_cache()
        return self.fs

    def _place(self, name: str, write: Callable[[str], object]) -> None:
        path = self.path(name)
        # A path that begins with a bucket has no folders, and making them would make the bucket.
        if self.is_local or path.startswith("/"):
            self.fs.makedirs(posixpath.dirname(path), exist_ok=True)
        if self._renames:
            self._place_by_renaming(path, write)
        if not self._renames:
            write(path)  # Object stores publish an upload only when it is complete.

    def _place_by_renaming(self, path: str, write: Callable[[str], object]) -> None:
        unfinished = f"{path}.{uuid.uuid4().hex[:8]}.partial"
        try:
            write(unfinished)
            try:
                os.replace(unfinished, path)
            except OSError as error:
                if error.errno not in UNSUPPORTED:
                    raise
                self._renames = False
        finally:
            with suppress(OSError):
                os.unlink(unfinished)
