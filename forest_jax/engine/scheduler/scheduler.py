"""Decides which requests run, and owns their slots and pages. On a mesh, each data replica has its own of both.

Older requests come first in everything, and a replica's pages can hold one whole context. So the oldest request always
advances, and none waits for ever.

A round may be scheduled while the one before it is in flight. A request's length is then known only within bounds, so
it gets pages for the most that it may need, and the device supplies the length. The device runs rounds in order, so
a page that no later round needs can be given away while the round in flight still reads it.
"""

import operator
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from forest_jax.engine.request import Request
from forest_jax.engine.scheduler.page_pool import PagePool, PrefixHit, extend_hashes
from forest_jax.engine.scheduler.window_pool import WindowHold, WindowPool
from forest_jax.forest.batch import salt_digest
from forest_jax.models.cache import Capacity

_TOKENS_FOR_A_REQUEST = 256  # of a cached prefix, which make up for one more request on its replica


class ScheduledRequest(NamedTuple):
    """One request's part in a round.

    Attributes:
        request: the request.
        length: how many of its known tokens have been read after this round; the least, until `Scheduler.advance`.
        room: the greatest depth of candidate that it can use.
        is_partial: whether more known tokens follow this round, which then gives it no new one.
        is_decoding: whether it has only its anchor to read.
        loans: the pages that it may write, each with its window page, if windows have a pool of their own.
    """

    request: Request
    length: int
    room: int = 0
    is_partial: bool = False
    is_decoding: bool = False
    loans: Sequence[tuple[int, int]] = ()


def paged_tokens(request: Request, loans: Sequence[tuple[int, int]], page_size: int) -> int:
    """How many of a request's tokens have a place in every layer."""
    return page_size * (request.cached // page_size + len(loans) if loans else len(request.pages))


class Admission(NamedTuple):
    """A request that starts to run, and the place of the recurrent state that it resumes from, if there is one."""

    request: Request
    saved_state: int | None


@dataclass
class DataReplica:
    """The free slots and the pages of one index of the mesh's `data` axis, and its requests, oldest first."""

    free_slots: list[int]
    pages: PagePool
    running: list[Request] = field(default_factory=list)
    holds: dict[int | None, WindowHold] = field(default_factory=dict)  # by slot

    @classmethod
    def empty(cls, capacity: Capacity) -> "DataReplica":
        windows = WindowPool(capacity.windows) if capacity.windows else None
        return cls(list(reversed(range(capacity.slots))), PagePool(capacity.pages, capacity.saved_states, windows))


class Scheduler:
    """Continuous batching over fixed pools of pages. A limit on rows holds for each replica.

    With `prefix_caching`, requests share the pages of equal prefixes. With `drafter_is_paged`, they also share the
    drafter's part of those pages.
    """

    def __init__(
        self, capacity: Capacity, replicas: int, max_concurrency: int, *, prefix_caching: bool, drafter_is_paged: bool
    ) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0
        self.max_concurrency = max_concurrency
        self.replicas = [DataReplica.empty(capacity) for _ in range(replicas)]
        self._page_size = capacity.page_size
        self._prefix_caching = prefix_caching
        self._drafter_is_paged = drafter_is_paged
        self._saves_states = capacity.saved_states > 0

    def split(self) -> tuple[list[Request], list[Request]]:
        """Return the running requests that decode, and those whose prompts are unread.

        A request that the round in flight must end is in neither.
        """
        decoding = []
        reading = []
        for request in self.running:
            length = request.least_length
            if length > request.cached + 1:
                reading.append(request)
            elif length < request.limit:
                decoding.append(request)
        return decoding, reading

    def advance(self, scheduled: Sequence[ScheduledRequest], *, drafts: bool) -> list[ScheduledRequest]:
        """Count a round in flight as run, once all earlier ones have been read, and return its exact lengths."""
        settled = []
        for item in scheduled:
            request = item.request
            if request.is_running:
                if item.is_decoding:
                    length = len(request.tokens)
                    room = min(item.room, request.limit - length - 1)
                    item = ScheduledRequest(request, length, room, is_decoding=True)
                    request.drafted = length if drafts else request.drafted
                request.cached = item.length
                request.expected = 0 if item.is_partial else 1 + item.room
            settled.append(item)
        return settled

    def reserve_worst_case(self) -> bool:
        """Give every running request pages for all that the round in flight may add, and return whether that worked."""
        return all(self._reserve(request, request.most_length) for request in self.running)

    def make_room(self) -> None:
        """Give every running request pages for its known tokens, preempting its replica's youngest if need be."""
        for replica in self.replicas:
            for request in replica.running:  # preemption shortens the list from its end
                while request.is_running and not self._reserve(request, len(request.tokens)):
                    self.preempt(replica.running[-1])

    def admit(self) -> list[Admission]:
        """Start the waiting requests that fit, in order."""
        admitted = []
        while self.waiting and len(self.running) < self.max_concurrency:
            request = self.waiting[0]
            reusable_pages = request.reusable_tokens // self._page_size
            hashes = self._page_hashes(request, reusable_pages)
            hits = [replica.pages.find(hashes) for replica in self.replicas]
            replica = self._best_replica(request, hits)
            if reader := self._reader_of(hashes, max(hit.matched for hit in hits)):
                self._keep_common_window(reader, hashes)
            if replica is None or reader:
                break
            self._start(self.waiting.popleft(), replica, hits[replica], len(hashes))
            admitted.append(Admission(request, hits[replica].saved_state))
        return admitted

    def decode(self, requests: Sequence[Request], depth: int) -> list[ScheduledRequest]:
        """Schedule decoding requests. Depth gives way to the length limit and to a lack of pages."""
        scheduled = []
        for request in requests:
            length = request.least_length
            room = min(depth, request.limit - length - 1)
            if room:
                self._reserve(request, min(request.most_length + room, request.limit - 1))
            loans = self._loans(request)
            room = min(room, paged_tokens(request, loans, self._page_size) - length)
            scheduled.append(ScheduledRequest(request, length, room, is_decoding=True, loans=loans))
        return scheduled

    def prefill(self, requests: Sequence[Request], rows: Sequence[int]) -> list[ScheduledRequest]:
        """Schedule chunks of unread prompts, in at most `rows[replica]` rows on each replica."""
        scheduled = []
        rows_left = list(rows)
        for request in requests:
            # A chunk must end wherever the recurrent state is to be saved.
            stops = [stop for stop in request.save_at if stop > request.cached]
            loans = self._loans(request)
            stops.append(paged_tokens(request, loans, self._page_size))
            length = min(len(request.tokens), request.cached + rows_left[request.replica], *stops)
            if length > request.cached:
                scheduled.append(
                    ScheduledRequest(request, length, is_partial=length < len(request.tokens), loans=loans)
                )
                rows_left[request.replica] -= length - request.cached
        return scheduled

    def catch_up(self, requests: Sequence[Request], rows: int, max_lag: int) -> list[ScheduledRequest]:
        """Schedule at most `rows` tokens for the drafter, of the requests on which it lags by more than `max_lag`."""
        scheduled = []
        rows_left = [rows] * len(self.replicas)
        for request in requests:
            if rows_left[request.replica] and request.drafter_lag > max_lag:
                chunk = min(request.drafter_lag - 1, rows_left[request.replica])  # the anchor is for `draft`
                scheduled.append(ScheduledRequest(request, request.drafted + chunk, is_partial=True))
                rows_left[request.replica] -= chunk
        return scheduled

    def cache_prefix(self, request: Request) -> int | None:
        """Offer the pages that a round has filled to later requests.

        Returns:
            The place at which to save the request's recurrent state, if that is due.
        """
        if not self._prefix_caching:
            return None
        pool = self.replicas[request.replica].pages
        full_pages = min(request.cached, len(request.tokens) - 1) // self._page_size
        if full_pages > request.offered_pages:
            hashes = self._page_hashes(request, full_pages)
            for index in range(request.offered_pages, full_pages):
                pool.cache_page(request.pages[index], hashes[index])
            request.offered_pages = full_pages
        if self._drafter_is_paged:
            pool.mark_drafted(request.pages[: request.drafted // self._page_size])
        if request.cached in request.save_at:
            return pool.place_for_state(request.page_hashes[full_pages - 1])
        return None

    def reset_prefix_cache(self) -> None:
        """Stop offering any page, since the device has lost their content."""
        for replica in self.replicas:
            replica.pages.reset_prefix_cache()

    def preempt(self, request: Request) -> None:
        """Send a request back to the head of the queue. It keeps its tokens, and is prefilled again."""
        self.remove(request)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def remove(self, request: Request) -> None:
        """Drop a request, and free what it holds."""
        if request.slot is not None:
            replica = self.replicas[request.replica]
            self.running.remove(request)
            replica.running.remove(request)
            replica.free_slots.append(request.slot)
            if windows := replica.pages.windows:
                windows.free(replica.holds.pop(request.slot), request.pages, request.offered_pages)
            replica.pages.free(request.pages)
            request.slot = None
            request.pages = []
            request.cached = 0
            request.drafted = 0
            request.expected = 0
        elif request in self.waiting:
            self.waiting.remove(request)

    def _best_replica(self, request: Request, hits: list[PrefixHit]) -> int | None:
        """The least loaded of the replicas that have room, if any has. A cached prefix counts in a replica's favour."""
        loads = {}
        for index, (replica, hit) in enumerate(zip(self.replicas, hits, strict=True)):
            missing = self._pages_for(len(request.tokens)) - len(hit.pages)
            # A spare page for each running request keeps a newcomer from being preempted at once.
            spare = len(replica.running)
            fits = replica.free_slots and missing + spare <= replica.pages.available_beside(hit)
            windows = replica.pages.windows
            if fits and (not windows or windows.has_room(hit.pages, len(hit.pages) + missing, spare)):
                cached_tokens = len(hit.pages) * self._page_size
                loads[index] = len(replica.running) - cached_tokens / _TOKENS_FOR_A_REQUEST
        return min(loads, key=loads.__getitem__, default=None)

    def _start(self, request: Request, index: int, hit: PrefixHit, reusable_pages: int) -> None:
        replica = self.replicas[index]
        replica.pages.share(hit)
        request.replica = index
        request.slot = replica.free_slots.pop()
        request.pages = list(hit.pages)
        request.offered_pages = len(hit.pages)
        request.cached = len(hit.pages) * self._page_size
        request.drafted = hit.drafted * self._page_size
        if not request.rounds:
            request.prefix_hit_tokens = request.cached
        # Where its text leaves a known one, as after a system prompt, and where a next turn would go on.
        resume_points = {hit.matched, reusable_pages}
        if self._saves_states:
            request.save_at = {pages * self._page_size for pages in resume_points} - {request.cached}
        if windows := replica.pages.windows:
            replica.holds[request.slot] = windows.share(hit.pages)
            replica.holds[request.slot].resume_points |= resume_points
        self._reserve(request, len(request.tokens))
        self.running.append(request)
        replica.running.append(request)

    def _page_hashes(self, request: Request, pages: int) -> list[bytes]:
        if not self._prefix_caching:
            return []
        extend_hashes(request.page_hashes, request.tokens, pages, self._page_size, salt_digest(request.params))
        return request.page_hashes[:pages]

    def _reader_of(self, hashes: list[bytes], matched: int) -> Request | None:
        """A running request that is about to fill the first page that is missing, which is worth a wait."""
        for other in self.running if matched < len(hashes) else ():
            if (
                other.offered_pages <= matched < len(other.page_hashes)
                and other.page_hashes[matched] == hashes[matched]
            ):
                return other
        return None

    def _keep_common_window(self, reader: Request, hashes: list[bytes]) -> None:
        """The request that waits will start where the two texts part."""
        if hold := self.replicas[reader.replica].holds.get(reader.slot):
            hold.resume_points.add(sum(map(operator.eq, reader.page_hashes, hashes)))

    def _loans(self, request: Request) -> Sequence[tuple[int, int]]:
        replica = self.replicas[request.replica]
        if not replica.pages.windows:
            return ()
        return replica.pages.windows.writable(
            replica.holds[request.slot], request.pages, request.cached // self._page_size
        )

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def _reserve(self, request: Request, tokens: int) -> bool:
        """Give a request pages for this many tokens. If there are too few, it gets none and the answer is False.

        Its window pages move along too, and it gets those only as far ahead as its next rounds can write.
        """
        replica = self.replicas[request.replica]
        windows = replica.pages.windows
        pages = self._pages_for(tokens)
        if windows:
            hold = replica.holds[request.slot]
            windows.slide(hold, request.pages, request.cached // self._page_size)
            if windows.missing(hold, pages) > windows.available:
                return False
        if (missing := pages - len(request.pages)) > 0:
            if missing > replica.pages.available:
                return False
            request.pages += replica.pages.allocate(missing)
        if windows:
            windows.extend(hold, request.pages, pages)
        return True
