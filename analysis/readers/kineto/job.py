"""A rank's place in its job, from the keys around a trace's events."""

import os
import re
from typing import Any

from msgspec.structs import replace

from ....formats.trace import read_metadata
from .arguments import LARGEST_WORLD, Arguments, count, counts, label, mapping

_RANK_IN_NAME = re.compile(r"(?<![a-z])(?:rank|worker)[-_ ]?(\d{1,6})(?!\d)", re.IGNORECASE)


class JobInfo:
    """The rank, its process groups, and what our own profiler noted about its collectives."""

    def __init__(self, keys: dict[str, Any], path: str) -> None:
        info = mapping(keys.get("distributedInfo"))
        stored = mapping(keys.get("stepwatch"))
        ours = read_metadata(stored)
        self.metadata = replace(ours, collectives=[]) if stored else None
        self.world_size = _rank_or_size(ours.world_size or info.get("world_size")) or None
        self.rank = _rank_or_size(info.get("rank") if ours.rank is None else ours.rank)
        if self.rank is None and (match := _RANK_IN_NAME.search(os.path.basename(path))):
            self.rank = int(match[1])
        self.backend = label(info.get("backend"))
        self.host = ours.host or label(keys.get("host_name"))

        self.groups: dict[str, tuple[int, ...]] = {}
        self.descriptions: dict[str, str] = {}
        self._sizes: dict[str, int | None] = {}
        self._backends: dict[str, str] = {}
        listed = info.get("pg_config")
        for group in map(mapping, listed if isinstance(listed, list) else ()):
            names = ("pg_name", "ranks", "pg_size", "pg_desc", "backend_config")
            self._add_group(*map(group.get, names))
        for own in ours.groups:
            self._add_group(own.name, own.ranks or None, None, own.description, own.backend)
        self._listed = list(self._sizes)

        # By the `External id` of a gloo annotation: its group and sequence number.
        self.recorded = {each.id: (each.group, count(each.seq)) for each in ours.collectives}

    def group_of(self, arguments: Arguments) -> str | None:
        """The group that an event names. What it says of a new group is kept."""
        name = label(arguments.group)
        if name is not None and name not in self.groups:
            members = list(arguments.members() or ()) or None
            self._add_group(name, members, arguments.group_size, arguments.group_description)
        return name

    def size_of(self, group: str | None) -> int | None:
        return self._sizes.get(group or "")

    def candidates(self, backend: str, size: int | None = None) -> list[str]:
        """The listed groups that could have run a collective, in the order of their creation."""
        return [
            name
            for name in self._listed
            if (size is None or self._sizes[name] in (size, None))
            and (backend not in ("nccl", "gloo") or backend in self._backends.get(name, backend))
        ]

    def _add_group(
        self, name: Any, ranks: Any, size: Any, description: Any, backend: Any = None
    ) -> None:
        if (name := label(name)) is None:
            return
        members, size = counts(ranks), _rank_or_size(size)
        # torch gives no ranks for a group of the whole world, and shortens long lists.
        whole_world = size == self.world_size or (size is None and ranks == [])
        if not members and whole_world:
            members = tuple(range(self.world_size or 0))
        if members:
            self.groups[name] = members
        self._sizes[name] = len(members) if members else size or self._sizes.get(name)
        if label(description) not in (None, "undefined"):
            self.descriptions[name] = str(description)
        if isinstance(backend, str) and ("nccl" in backend or "gloo" in backend):
            self._backends.setdefault(name, backend)


def _rank_or_size(value: Any) -> int | None:
    number = count(value)
    return number if number is not None and number <= LARGEST_WORLD else None
