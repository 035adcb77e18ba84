"""What the traces say outright about groups, sequence numbers and peers."""

from collections import defaultdict

import numpy as np

from ...common.formatting import rank_list
from ..arrays import labels, least_by, split_by
from ..intervals import Flags, Ints
from .calls import UNKNOWN, Calls, Group


class Groups:
    """Fills `calls.groups`, and `calls.group` where a trace names a call's group."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        # A name alone is not an identity: the parts of a split group can share one.
        self._by_name: dict[str, dict[tuple[int, ...], int]] = defaultdict(dict)
        self._by_ranks: dict[tuple[int, ...], int] = {}
        self.declared: dict[int, list[int]] = {}  # Each rank's groups, in order of creation.
        named = {}
        for rank, summary in calls.summaries.items():
            named[rank] = {
                name: self._declare(name, ranks, summary.group_descriptions.get(name))
                for name, ranks in summary.groups.items()
                if rank in ranks
            }
            for alias, name in summary.group_aliases.items():
                if name in named[rank]:
                    self._by_name[alias][summary.groups[name]] = named[rank][name]
            # Groups with equal members can't be told apart by timing: the first stands for all.
            self.declared[rank] = [self._by_ranks[summary.groups[name]] for name in named[rank]]
        self._name_calls(named)
        self.world = self.of_ranks(tuple(range(calls.world_size)))

    def of_ranks(self, ranks: tuple[int, ...]) -> int:
        """The group with these members, which is made up if no trace declares it."""
        if ranks not in self._by_ranks:
            name = "world" if len(ranks) == self._calls.world_size else rank_list(ranks)
            self._declare(name, ranks, None)
        return self._by_ranks[ranks]

    def choices(self, rank: int) -> list[int]:
        """The groups that a call of this rank could be in, if it is in none by name."""
        groups = self._calls.groups
        return [each for each in self.declared[rank] if len(groups[each].ranks) > 1]

    def distinct(self, among: Flags) -> Ints:
        """Each call's group, with groups of equal members as one where a name was guessed."""
        calls = self._calls
        first = np.array([self._by_ranks.get(g.ranks, at) for at, g in enumerate(calls.groups)])
        guessed = np.zeros((len(first), 2), dtype=np.bool_)
        circle, place = first[calls.group], calls.on_host.astype(np.int64)
        unnamed = among & ~calls.paired & ~calls.named
        guessed[circle[unnamed], place[unnamed]] = True
        return np.where(guessed[circle, place], circle, calls.group)

    def complete_sizes(self) -> None:
        """A gather's size is its input times the ranks of its group, which is known by now."""
        calls = self._calls
        members = np.array([group.size or 0 for group in calls.groups])[calls.group]
        gathers = calls.is_any({"all_gather", "gather"}) & (calls.input_size >= 0)
        rows = gathers & (calls.size == UNKNOWN) & (members > 0)
        calls.size[rows] = calls.input_size[rows] * members[rows]

    def _declare(self, name: str, ranks: tuple[int, ...], description: str | None) -> int:
        known, groups = self._by_name[name], self._calls.groups
        if ranks not in known:
            known[ranks] = len(groups)
            self._by_ranks.setdefault(ranks, len(groups))
            unique = name if len(known) == 1 else f"{name} ({rank_list(ranks)})"
            groups.append(Group(unique, ranks, len(ranks) or None, description))
        return known[ranks]

    def _name_calls(self, named: dict[int, dict[str, int]]) -> None:
        calls = self._calls
        seen: dict[int, list[int]] = defaultdict(list)
        for rank, rows in calls.of_rank.items():
            summary, codes = calls.summaries[rank], named[rank]
            kinds = summary.collectives.kinds
            for name, size in {call.group: call.group_size for call in kinds}.items():
                if name is not None and name not in codes:
                    lists = self._by_name[name].items()
                    codes[name] = next((code for ranks, code in lists if rank in ranks), UNKNOWN)
                    if codes[name] == UNKNOWN:  # No trace lists its members.
                        codes[name] = self._declare(name, (), summary.group_descriptions.get(name))
                        calls.groups[codes[name]].size = size
                        seen[codes[name]].append(rank)
            by_kind = [UNKNOWN if call.group is None else codes[call.group] for call in kinds]
            calls.group[rows] = np.take(by_kind, summary.collectives.rows["kind"])
        for code, ranks in seen.items():
            calls.groups[code].ranks = tuple(ranks)
        self._name_by_lane()

    def _name_by_lane(self) -> None:
        """A call without a name, on a stream that only one group uses, is in that group."""
        calls = self._calls
        unnamed = calls.group == UNKNOWN
        if unnamed.all() or not unnamed.any():
            return
        for rows in split_by(calls.all[~calls.paired], calls.rank, calls.lane):
            if len(names := set(calls.group[rows].tolist()) - {UNKNOWN}) == 1:
                calls.group[rows] = names.pop()


def drop_false_sequences(calls: Calls) -> None:
    """Forget a group's sequence numbers if equal numbers stand on different collectives.

    Gloo's counter also counts sends and receives, so it can run apart between ranks.
    """
    calls.sequence[(calls.group == UNKNOWN) | calls.paired] = UNKNOWN
    rows = calls.all[calls.sequence >= 0]
    numbers = labels(calls.group[rows], calls.sequence[rows])
    first = rows[least_by(numbers, calls.start[rows])][numbers]
    known = ~calls.is_any({"unknown"})

    def differ(column: Ints) -> Flags:
        own, other = column[rows], column[first]
        return np.asarray((own != other) & (own >= 0) & (other >= 0))

    false = differ(np.where(known, calls.operation, UNKNOWN)) | differ(calls.shared_size)
    false |= differ(np.where(calls.on_host, calls.step, UNKNOWN))
    for group in set(calls.group[rows[false]].tolist()):
        calls.sequence[calls.group == group] = UNKNOWN
    # One number on several kernels of a rank (a coalesced call) identifies none of them.
    copies = labels(calls.rank[rows], numbers)
    repeated = np.bincount(numbers, np.bincount(copies)[copies] > 1) > 0
    calls.sequence[rows[repeated[numbers]]] = UNKNOWN


def resolve_peers(calls: Calls, groups: Groups) -> None:
    """Without its group, a send's peer is a place in some group: find one where it is answered."""
    directed = calls.sends | calls.receives
    if calls.world_size == 2:
        calls.peer[calls.paired] = 1 - calls.rank[calls.paired]
        return
    parts = split_by(calls.all[directed & (calls.peer >= 0)], calls.rank, calls.sends, calls.peer)
    ends = [(int(calls.rank[r[0]]), bool(calls.sends[r[0]]), int(calls.peer[r[0]])) for r in parts]
    made = set(ends)
    for rows, (rank, sends, place) in zip(parts, ends, strict=True):
        choices = groups.choices(rank)
        for group in choices if len(choices) > 1 else ():
            ranks = calls.groups[group].ranks
            if place < len(ranks) and (ranks[place], not sends, ranks.index(rank)) in made:
                unnamed = rows[calls.group[rows] == UNKNOWN]
                calls.peer[unnamed], calls.group[unnamed] = ranks[place], group
                calls.groups[group].inferred |= len(unnamed) > 0
                break
    impossible = (calls.peer == calls.rank) | (calls.peer >= calls.world_size)
    calls.peer[calls.paired & impossible] = UNKNOWN
