"""The calls that we make on a key-value store of torch.distributed. None waits for a key."""

from typing import Any

_ABSENT = b"\0absent"


class Store:
    """With the store's host frozen any call can block for ever, so only the link makes them."""

    def __init__(self, raw: Any, prefix: str = "stepwatch/") -> None:
        self._raw = raw
        self._prefix = prefix

    def under(self, folder: str) -> "Store":
        return Store(self._raw, f"{self._prefix}{folder}/")

    def set(self, key: str, value: bytes) -> None:
        self._raw.set(self._prefix + key, value)

    def get(self, key: str) -> bytes | None:
        """One call, which changes nothing. torch's own `get` would block on a missing key."""
        value = self.swap(key, _ABSENT, _ABSENT)
        return None if value == _ABSENT else value

    def get_existing(self, keys: list[str]) -> list[bytes]:
        return list(self._raw.multi_get([self._prefix + key for key in keys]))

    def swap(self, key: str, expected: bytes, value: bytes) -> bytes:
        """Set the key if it holds `expected`, which is b"" for a new key. Return what it holds."""
        return bytes(self._raw.compare_set(self._prefix + key, expected, value))

    def add(self, key: str, amount: int) -> int:
        return int(self._raw.add(self._prefix + key, amount))

    def append(self, key: str, value: bytes) -> None:
        self._raw.append(self._prefix + key, value)

    def delete(self, key: str) -> None:
        self._raw.delete_key(self._prefix + key)
