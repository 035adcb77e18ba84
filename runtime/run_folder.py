"""A run's folder, local or behind an fsspec URL. Files appear in it whole or not at all."""

import os
import posixpath
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import fsspec
import msgspec
from fsspec.implementations.local import LocalFileSystem

from .version import FORMAT


class RunFolder:
    """Names are relative and use forward slashes. Nothing is created before the first write."""

    def __init__(self, location: str | os.PathLike[str], run_id: str | None = None) -> None:
        # On the shared instance, our writes would join the transaction of a Lightning checkpoint.
        self.fs, self.root = fsspec.core.url_to_fs(os.fspath(location), skip_instance_cache=True)
        self.is_local = isinstance(self.fs, LocalFileSystem)
        self.location: str = self.root if self.is_local else os.fspath(location).rstrip("/")
        self._run_id = run_id
        self._claimed: set[str] = set()

    def path(self, name: str) -> str:
        """The name as `self.fs` takes it; an absolute path where the folder is local."""
        return posixpath.join(self.root, name)

    def url(self, name: str) -> str:
        """The name as a person or another process can open it."""
        return posixpath.join(self.location, name)

    def exists(self, name: str) -> bool:
        self.fs.invalidate_cache()
        return bool(self.fs.exists(self.path(name)))

    def names(self, folder: str = "") -> list[str]:
        """What a subfolder holds, sorted, without unfinished files. A missing one holds nothing."""
        self.fs.invalidate_cache()
        try:
            paths = self.fs.ls(self.path(folder), detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        found = (posixpath.basename(path.rstrip("/")) for path in paths)
        return sorted(name for name in found if not name.endswith(".partial"))

    def read_bytes(self, name: str) -> bytes:
        return bytes(self.fs.cat_file(self.path(name)))

    def write_bytes(self, name: str, data: bytes) -> None:
        self._place(name, lambda path: self.fs.pipe_file(path, data))

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        """Write one of our own formats, which all carry the format's number."""
        encoded = msgspec.json.encode({"format": FORMAT, **content})
        self.write_bytes(name, msgspec.json.format(encoded, indent=1) + b"\n")

    def put_file(self, name: str, local_path: str | os.PathLike[str]) -> None:
        self._place(name, lambda path: self.fs.put_file(os.fspath(local_path), path))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path(name))

    def claim(self, name: str) -> None:
        """Call before writing a name that every run uses: an earlier run's file is moved aside."""
        if self._run_id is None or name in self._claimed:
            return
        if self.exists(name):
            aside = self.path(f"earlier/before-{self._run_id}/{name}")
            self.fs.makedirs(posixpath.dirname(aside), exist_ok=True)
            self.fs.mv(self.path(name), aside)
        self._claimed.add(name)

    def _place(self, name: str, write: Callable[[str], object]) -> None:
        path = self.path(name)
        self.fs.makedirs(posixpath.dirname(path), exist_ok=True)
        if not self.is_local:
            write(path)  # Object stores publish an upload only when it is complete.
            return
        unfinished = f"{path}.{uuid.uuid4().hex[:8]}.partial"
        try:
            write(unfinished)
            os.replace(unfinished, path)
        finally:
            with suppress(OSError):
                os.unlink(unfinished)
