"""All traffic between ranks: one thread, one connection, one codec and one budget of calls.

Each rank keeps one *post* up to date, and the leader, rank 0, one *bulletin*. Both hold the newest
state of each topic and never a change of it, so whatever an outage of the store swallows is simply
sent again. Every other thread only reads and writes this object's memory.
"""

import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec
from msgspec.msgpack import decode, encode

from ...common.log import info, warn, warn_once
from ...common.polling import comes_true
from ...common.ticker import Ticker
from . import membership
from .backend import Backend
from .store import Store

_Up = TypeVar("_Up")
_Down = TypeVar("_Down")

_ROUNDS_A_SECOND = 1_600  # Of all ranks together. A round is two calls, or three with news.
_POSTS_READ_A_SECOND = 4_000
_POSTS_READ_AT_ONCE = 500
_SHORTEST_ROUND_SECONDS = 0.25  # Waking a thread costs more than all that it then does.
_SHORTEST_HURRIED_ROUND_SECONDS = 0.1
_HURRY_SECONDS = 1.0
_SHORTEST_BEAT_SECONDS = 0.5
_BEAT_SECONDS_IN_A_FILE = 300.0
_LEADERS_ROUND_SECONDS = 0.5
_LATE_SECONDS = 1.5
_FAILURES_BEFORE_A_LINE = 3
_LONGEST_RETRY_SECONDS = 30.0
_PART_BYTES = 4 << 20  # The store refuses values above 8 MiB.


@dataclass(frozen=True)
class Topic(Generic[_Up, _Down]):
    """What ranks post on one subject, and what the leader announces on it."""

    name: str
    up: type[_Up]
    down: type[_Down]


class _Message(msgspec.Struct, array_like=True):
    """A post or a bulletin."""

    sender: int
    number: int
    topics: dict[str, bytes]
    parts: int = 0  # Of all the parcels that this rank has sent.
    is_off: bool = False
    store_will_close: bool = False


class RankLink:
    """Without a store it links a rank to itself, so that one process runs the same protocols."""

    def __init__(
        self,
        backend: Backend,
        run_id: str,
        slot: str | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`slot` is where this rank has taken its seat, or None if it is alone."""
        self.rank, self.world_size = backend.rank, backend.world_size
        self.has_store = slot is not None
        self.is_sparing = self.has_store and not backend.store_is_a_server
        """Whether every write stays in the store for good, so that only news is posted."""
        shortest = _SHORTEST_BEAT_SECONDS if self.is_sparing else _SHORTEST_ROUND_SECONDS
        self.round_seconds = max(shortest, self.world_size / _ROUNDS_A_SECOND)
        self.beat_seconds = max(_SHORTEST_BEAT_SECONDS, self.round_seconds)
        self.silent_after = 2 * self.beat_seconds + _LATE_SECONDS
        self.is_leading = self.rank == 0 or not self.has_store
        self.bulletins = self.readings = 0
        """How many bulletins this rank has heard, and how often it has read the posts."""
        self.leader_silence = self._bulletins_age = 0.0
        self.reads_eagerly = False
        self._backend, self._run_id, self._slot = backend, run_id, slot
        self._clock = clock
        self._post, self._bulletin = _Message(self.rank, 0, {}), _Message(self.rank, 0, {})
        self._posts: dict[int, _Message] = {}
        self._ages: dict[int, float] = {}
        self.roster: list[int] = []
        """For the leader: the ranks that have joined the run."""
        self._unsent_parts: deque[bytes] = deque()
        self._parts: defaultdict[int, list[bytes]] = defaultdict(list)
        self._parcels: defaultdict[str, deque[bytes]] = defaultdict(deque)
        self._sent: dict[str, bytes] = {}
        self._is_urgent = self._is_announcing = self._awaits_bulletin = self._would_lead = False
        self._store: Store | None = None
        self._group = backend.process_group_id()
        self._heard_at = self._read_at = clock()
        self._steady_from = -math.inf
        self._posted_at = self._retry_at = self._hurried_until = -math.inf
        self._failures = 0
        self._flushed = threading.Event()
        self._ticker = Ticker("link", self.round_seconds, self.exchange, finish=self.leave)

    # For any thread.

    def post(self, topic: Topic[_Up, _Down], value: _Up, urgent: bool = False) -> None:
        """It goes out with the next heartbeat, or at once if it is `urgent`."""
        self._post.topics = self._post.topics | {topic.name: encode(value)}
        if urgent and self.has_store:
            self._is_urgent = True
            self._flushed.clear()
            self._ticker.wake()

    def flush(self, seconds: float = 0.0) -> bool:
        """Whether every urgent post has reached the store, after waiting at most this long."""
        return not self.has_store or self._flushed.wait(0 if self._failures else seconds)

    def posts(self, topic: Topic[_Up, _Down]) -> Iterator[tuple[int, _Up, float]]:
        """For the leader: each rank that posts on this topic, its post, and that post's age."""
        for rank, post in (self._posts | {self.rank: self._post}).items():
            if (value := post.topics.get(topic.name)) is not None:
                age = 0.0 if rank == self.rank else self._ages[rank]
                yield rank, decode(value, type=topic.up), age

    def announce(self, topic: Topic[_Up, _Down], value: _Down, urgent: bool = True) -> None:
        self._bulletin.topics = self._bulletin.topics | {topic.name: encode(value)}
        self.bulletins += 1
        if urgent and self.has_store:
            self._is_announcing = True
            self._flushed.clear()
            self._ticker.wake()

    def announced(self, topic: Topic[_Up, _Down]) -> _Down | None:
        value = self._bulletin.topics.get(topic.name)
        return None if value is None else decode(value, type=topic.down)

    def send(self, topic: Topic[_Up, _Down], parcel: bytes) -> None:
        """Send rank 0 something that is too large for a post, once."""
        for start in range(0, len(parcel), _PART_BYTES):
            is_last = start + _PART_BYTES >= len(parcel)
            self._unsent_parts.append(
                encode((topic.name * is_last, parcel[start : start + _PART_BYTES]))
            )
        self._is_urgent = True
        self._flushed.clear()
        self._ticker.wake()

    def parcels(self, topic: Topic[_Up, _Down]) -> Iterator[bytes]:
        """For rank 0: those that have come since the last call."""
        come = self._parcels[topic.name]
        return (come.popleft() for _ in range(len(come)))

    def hurry(self) -> None:
        """News is likely in the next moments, so the rounds of a small job come more often."""
        if self.has_store and not self.is_sparing:
            was_hurried, self._hurried_until = self.is_hurried, self._clock() + _HURRY_SECONDS
            if not was_hurried and self.round_seconds == _SHORTEST_ROUND_SECONDS:
                self._ticker.wake()

    @property
    def is_hurried(self) -> bool:
        return self._clock() < self._hurried_until

    def offer_to_lead(self) -> None:
        """Call while the leader is silent. One rank then stands in until rank 0 is heard again."""
        self._would_lead = True

    @property
    def is_linked(self) -> bool:
        """Whether this rank is in touch with a leader, or has been."""
        is_whole = self.is_leading or self._bulletin.number > 0
        return self.world_size == 1 or (self.has_store and is_whole and not self._bulletin.is_off)

    @property
    def is_cut_off(self) -> bool:
        """Whether the job has destroyed its process group, and the store with it."""
        backend = self._backend
        is_gone = self.has_store and backend.process_group_id() is None
        return is_gone and not backend.store_outlives_group

    @property
    def store_silence(self) -> float:
        return self._clock() - self._heard_at if self.has_store else 0.0

    @property
    def steady_seconds(self) -> float:
        """For how long the store has answered since it, or this process, was last away."""
        return self._heard_at - self._steady_from if self.has_store else math.inf

    def start(self) -> None:
        if self.has_store:
            self._ticker.start()
            self._ticker.wake()

    def close(self) -> None:
        self._ticker.stop(2 * self.round_seconds + 2 * _LATE_SECONDS)

    # For the link's own thread.

    def exchange(self) -> None:
        """One round of talk. After any failure the next rounds connect anew, ever more rarely."""
        if self._bulletin.is_off or self._clock() < self._retry_at:
            return
        try:
            store = self._connected()
            if store is not None:
                self._talk(store)
        except RuntimeError as error:
            self._store, self._failures = None, self._failures + 1
            pause = min(self.round_seconds * 2 ** min(self._failures, 10), _LONGEST_RETRY_SECONDS)
            self._retry_at = self._clock() + max(pause, self.round_seconds)
            if self._failures == _FAILURES_BEFORE_A_LINE and self._speaks_of_the_store:
                warn(f"rank {self.rank} cannot reach the store ({str(error).splitlines()[0]})")

    def leave(self) -> None:
        """Send the last post. The last rank to leave removes the run's keys."""
        with suppress(RuntimeError):
            store = None if self._failures else self._connected()
            if store is None:
                return
            self._bulletin.store_will_close |= (
                self.rank == 0 and self._backend.first_rank_hosts_store
            )
            self._send_post(store)
            if self.is_leading:
                self._send_bulletin(store)
            # The store may end with this process, so the others must leave or hear of that first.
            if self.rank == 0 and self._bulletin.store_will_close:
                comes_true(lambda: store.add("present", 0) == 1, self.round_seconds + _LATE_SECONDS)
            is_last = store.add("present", -1) <= 0
            # While its slot names the run, its seats must stay taken.
            if is_last and (slots := self._backend.shared_store(in_jobs_namespace=True)):
                membership.close_slot(slots, str(self._slot), self._run_id)
                membership.remove_keys(store)
        self._store = None

    @property
    def _speaks_of_the_store(self) -> bool:
        return self.rank in (0, self.world_size - 1) and not self._bulletin.store_will_close

    def _connected(self) -> Store | None:
        """Until rank 0 allows more, it is the job's connection."""
        backend, group = self._backend, self._backend.process_group_id()
        if group is None and not backend.store_outlives_group:
            self._store, self._group = None, None
            # The store goes with rank 0's group, at any moment, unless that awaits our parcel.
            found = backend.own_store() if self._unsent_parts else None
            return found and found.under(self._run_id)
        is_new = self._failures > 0
        if group not in (None, self._group):
            self._store, self._group, is_new = None, group, True
        if self._bulletin.store_will_close and not backend.store_is_listening():
            raise RuntimeError("its host has left")
        if self._store is not None:
            return self._store
        is_own = backend.store_is_a_server and (self.is_linked or group is None)
        found = backend.own_store() if is_own else backend.shared_store()
        if found is None:
            raise RuntimeError("nothing listens there")
        store = found.under(self._run_id)
        self._store = store if is_own else None
        if is_new:  # It may be another store than before, or one that has lost its keys.
            self.roster, self._is_urgent, self._is_announcing = [], True, True
            membership.take_seat(store, self.rank)
        return store

    def _talk(self, store: Store) -> None:
        beat = _BEAT_SECONDS_IN_A_FILE if self.is_sparing else self.beat_seconds
        # A little early is on time, or a heartbeat would wait for a whole further round.
        is_due = (
            self._clock() - self._posted_at > 0.9 * beat and self._post.topics is not self._sent
        )
        if self._is_urgent or is_due:
            self._send_post(store)
            self._is_announcing |= self.is_leading
        (self._lead if self.is_leading else self._follow)(store)
        now = self._clock()
        if now - self._heard_at > self.round_seconds + _LATE_SECONDS:
            self._steady_from = now
        if self._failures >= _FAILURES_BEFORE_A_LINE and self._speaks_of_the_store:
            info(f"rank {self.rank} reaches the store again")
        self._heard_at, self._failures = now, 0
        if not (self._is_urgent or (self._is_announcing and self.is_leading)):
            self._flushed.set()
        pause = self.round_seconds
        if self.is_hurried:
            pause = max(_SHORTEST_HURRIED_ROUND_SECONDS, self.world_size / _ROUNDS_A_SECOND)
        self._ticker.seconds = min(pause, _LEADERS_ROUND_SECONDS) if self.is_leading else pause

    def _send_post(self, store: Store) -> None:
        post, self._is_urgent = self._post, False
        while self._unsent_parts:
            key = f"parcel/{self.rank}/{post.parts}"
            store.append("parcels", f"{key} ".encode())
            store.set(key, self._unsent_parts[0])
            self._unsent_parts.popleft()
            post.parts += 1
        post.number += 1
        self._sent, self._posted_at, self._awaits_bulletin = post.topics, self._clock(), True
        store.set(f"post/{self.rank}", encode(post))

    def _send_bulletin(self, store: Store) -> None:
        self._is_announcing = False
        self._bulletin.sender = self.rank
        self._bulletin.number += 1
        store.set("bulletin", encode(self._bulletin))

    def _follow(self, store: Store) -> None:
        before, heard = self._bulletin, store.get("bulletin")
        bulletin = decode(heard, type=_Message) if heard else before
        if (bulletin.sender, bulletin.number) != (before.sender, before.number):
            self._bulletin, self.leader_silence, self._awaits_bulletin = bulletin, 0.0, False
            self.bulletins, self._bulletins_age = self.bulletins + 1, 0.0
        else:
            self._bulletins_age += (gap := self._believable(self._heard_at))
            # In a file, the leader writes only in answer to a post.
            self.leader_silence += gap * self._awaits_bulletin
        if self._would_lead and self.leader_silence > self.silent_after:
            self._claim_the_lead(store)
        self._would_lead = False

    def _claim_the_lead(self, store: Store) -> None:
        silent = f"{self._bulletin.sender} {self._bulletin.number} ".encode()
        held, claim = store.get("stand-in") or b"", b"%b%d" % (silent, self.rank)
        if not held.startswith(silent) and store.swap("stand-in", held, claim) == claim:
            self._posts, self._ages, self._read_at = {}, {}, self._clock()
            self._read_posts(store)
            self._ages[0] = self._ages[self._bulletin.sender] = self._bulletins_age
            self.is_leading = self._is_announcing = True

    def _lead(self, store: Store) -> None:
        if self._bulletin.number == 0 and (why := self._backend.why_no_more_connections()):
            warn_once(f"{why}; each rank is watched alone")
            self._bulletin.is_off = self._is_announcing = True
        pause = self.world_size / _POSTS_READ_A_SECOND / (5 if self.reads_eagerly else 1)
        is_due = self._clock() - self._read_at >= pause
        changed = self._read_posts(store) if is_due else []
        if self.rank != 0 and 0 in changed:
            self.is_leading, self.leader_silence = False, 0.0
        elif changed or self._is_announcing or self._bulletin.number == 0:
            self._send_bulletin(store)

    def _read_posts(self, store: Store) -> list[int]:
        """Return the ranks whose post is new."""
        if len(self.roster) < self.world_size:
            self.roster = membership.roster(store)
        gap, self._read_at = self._believable(self._read_at), self._clock()
        changed = []
        for start in range(0, len(self.roster), _POSTS_READ_AT_ONCE):
            ranks = self.roster[start : start + _POSTS_READ_AT_ONCE]
            values = store.get_existing([f"post/{rank}" for rank in ranks])
            for rank, value in zip(ranks, values, strict=True):
                if rank == self.rank or value.isalnum():  # A seat's token is no post yet.
                    continue
                before, post = self._posts.get(rank), decode(value, type=_Message)
                if before and before.number == post.number:
                    self._ages[rank] += gap
                    continue
                for number in range(before.parts if before else 0, post.parts * (self.rank == 0)):
                    self._fetch_part(store, rank, number)
                self._ages[rank], self._posts[rank] = 0.0, post
                changed.append(rank)
        self.readings += 1
        return changed

    def _fetch_part(self, store: Store, rank: int, number: int) -> None:
        if part := store.get(f"parcel/{rank}/{number}"):
            topic, content = decode(part, type=tuple[str, bytes])
            self._parts[rank].append(content)
            if topic:  # Only a parcel's last part names it.
                self._parcels[topic].append(b"".join(self._parts.pop(rank)))
            store.delete(f"parcel/{rank}/{number}")

    def _believable(self, since: float) -> float:
        """The time since then. A longer gap is ours or the store's, and no other rank's silence."""
        return min(self._clock() - since, 1.5 * self.beat_seconds)
