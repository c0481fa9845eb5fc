"""Decides who runs, and owns the slots and pages. On a mesh, each `data` shard has its own of both.

Older requests come first in everything, and a shard's pages can hold one whole context. So the oldest request always
advances, and none waits for ever.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from forest_jax.engine.request import Request
from forest_jax.models.cache import Capacity


class Work(NamedTuple):
    """One request's part in a round, as the fields of the same names in `Batch`."""

    request: Request
    length: int
    room: int


@dataclass
class Shard:
    """What one `data` shard has free, and its requests, oldest first."""

    free_slots: list[int]
    free_pages: list[int]
    running: list[Request] = field(default_factory=list)


class Scheduler:
    """Continuous batching over fixed pools of pages. A limit on rows is for each shard."""

    def __init__(self, capacity: Capacity, shards: int, max_concurrency: int) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0
        self.shards = [Shard([*range(capacity.slots)][::-1], [*range(capacity.pages)][::-1]) for _ in range(shards)]
        self._page_size, self.max_concurrency = capacity.page_size, max_concurrency

    def make_room(self) -> None:
        """Give every running request pages for its known tokens, preempting its shard's youngest if need be."""
        for shard in self.shards:
            for request in shard.running:  # preemption shortens the list from its end
                while request.slot >= 0 and not self._reserve(request, len(request.tokens)):
                    self.preempt(shard.running[-1])

    def admit(self) -> list[Request]:
        """Start the waiting requests that fit, in order, each on the shard that has the fewest."""
        admitted: list[Request] = []
        while self.waiting and len(self.running) < self.max_concurrency:
            request = self.waiting[0]
            # A spare page for each running request keeps a newcomer from being preempted at once.
            pages = self._pages_for(len(request.tokens))
            open_shards = [
                index
                for index, shard in enumerate(self.shards)
                if shard.free_slots and pages + len(shard.running) <= len(shard.free_pages)
            ]
            if not open_shards:
                break
            request.shard = min(open_shards, key=lambda index: len(self.shards[index].running))
            self._reserve(request, len(request.tokens))
            request.slot = self.shards[request.shard].free_slots.pop()
            for requests in (self.running, self.shards[request.shard].running, admitted):
                requests.append(request)
            self.waiting.popleft()
        return admitted

    def preempt(self, request: Request) -> None:
        """Send a request back to the head of the queue. It keeps its tokens, and is prefilled again."""
        self.remove(request)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def remove(self, request: Request) -> None:
        """Forget a request, and free what it holds."""
        if request.slot >= 0:
            shard = self.shards[request.shard]
            self.running.remove(request)
            shard.running.remove(request)
            shard.free_slots.append(request.slot)
            shard.free_pages += reversed(request.pages)
            request.slot, request.pages, request.cached, request.drafted = -1, [], 0, 0
        elif request in self.waiting:
            self.waiting.remove(request)

    def prefill(self, rows: int) -> list[Work]:
        """A round of at most `rows` known tokens, or nothing if no prompt is unread. Decoding requests ride along."""
        if all(len(request.tokens) - request.cached == 1 for request in self.running):
            return []
        work = []
        for shard in self.shards:
            behind = [request for request in shard.running if len(request.tokens) - request.cached > 1]
            riders = [request for request in shard.running if len(request.tokens) - request.cached == 1]
            left = rows
            for request in riders[: rows // 2 if behind else rows] + behind:
                length = min(len(request.tokens), request.cached + left)
                if length > request.cached:
                    work.append(Work(request, length, 0 if length == len(request.tokens) else -1))
                    left -= length - request.cached
        return work

    def catch_up(self, rows: int, max_lag: int) -> list[Work]:
        """At most `rows` tokens for the drafter to prefill, of the requests on which it lags by more than `max_lag`."""
        work, left = [], [rows] * len(self.shards)
        for request in self.running:
            if left[request.shard] and len(request.tokens) - request.drafted > max_lag:
                # The anchor is for `draft`.
                length = min(len(request.tokens) - 1, request.drafted + left[request.shard])
                work.append(Work(request, length, -1))
                left[request.shard] -= length - request.drafted
        return work

    def decode(self, depth: int) -> list[Work]:
        """A round for all running requests. Depth gives way to the length limit and to a lack of pages."""
        work = []
        for request in self.running:
            length = len(request.tokens)
            room = min(depth, request.limit - length - 1)
            self._reserve(request, length + room)
            work.append(Work(request, length, min(room, len(request.pages) * self._page_size - length)))
        return work

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def _reserve(self, request: Request, tokens: int) -> bool:
        missing, free = self._pages_for(tokens) - len(request.pages), self.shards[request.shard].free_pages
        if missing > len(free):
            return False
        request.pages += [free.pop() for _ in range(missing)]
        return True
