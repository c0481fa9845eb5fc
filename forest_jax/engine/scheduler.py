"""Decides who runs, and owns the slots and pages.

Older requests come first in everything, and the pages can hold one whole context. So the oldest request always
advances, and none waits for ever.
"""

from collections import deque
from typing import NamedTuple

from forest_jax.engine.request import Request
from forest_jax.models.cache import Capacity


class Work(NamedTuple):
    """One request's part in a round, as the fields of the same names in `Batch`."""

    request: Request
    length: int
    room: int


class Scheduler:
    """Continuous batching over a fixed pool of pages."""

    def __init__(self, capacity: Capacity) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0
        self.free_pages = list(reversed(range(capacity.pages)))
        self._free_slots = list(reversed(range(capacity.slots)))
        self._page_size = capacity.page_size

    def make_room(self) -> None:
        """Give every running request pages for its known tokens, preempting the youngest if need be."""
        for request in self.running:  # preemption shortens the list from its end
            while request.slot >= 0 and not self._reserve(request, len(request.tokens)):
                self.preempt(self.running[-1])

    def admit(self) -> list[Request]:
        """Start the waiting requests that fit, in order."""
        admitted = []
        while self.waiting and self._free_slots:
            request = self.waiting[0]
            # A spare page for each running request keeps a newcomer from being preempted at once.
            if self._pages_for(len(request.tokens)) + len(self.running) > len(self.free_pages):
                break
            self._reserve(request, len(request.tokens))
            request.slot = self._free_slots.pop()
            self.running.append(self.waiting.popleft())
            admitted.append(request)
        return admitted

    def preempt(self, request: Request) -> None:
        """Send a request back to the head of the queue. It keeps its tokens, and is prefilled again."""
        self.remove(request)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def remove(self, request: Request) -> None:
        """Forget a request, and free what it holds."""
        if request.slot >= 0:
            self.running.remove(request)
            self._free_slots.append(request.slot)
            self.free_pages += reversed(request.pages)
            request.slot, request.pages, request.cached, request.drafted = -1, [], 0, 0
        elif request in self.waiting:
            self.waiting.remove(request)

    def prefill(self, rows: int) -> list[Work]:
        """A round of at most `rows` known tokens, or nothing if no prompt is unread. Decoding requests ride along."""
        behind = [request for request in self.running if len(request.tokens) - request.cached > 1]
        if not behind:
            return []
        riders = [request for request in self.running if len(request.tokens) - request.cached == 1][: rows // 2]
        work = []
        for request in riders + behind:
            length = min(len(request.tokens), request.cached + rows)
            if length > request.cached:
                work.append(Work(request, length, 0 if length == len(request.tokens) else -1))
                rows -= length - request.cached
        return work

    def catch_up(self, rows: int, max_lag: int) -> list[Work]:
        """At most `rows` tokens for the drafter to prefill, of the requests on which it lags by more than `max_lag`."""
        work = []
        for request in self.running:
            if rows and len(request.tokens) - request.drafted > max_lag:
                length = min(len(request.tokens) - 1, request.drafted + rows)  # the anchor is for `draft`
                work.append(Work(request, length, -1))
                rows -= length - request.drafted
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
        missing = self._pages_for(tokens) - len(request.pages)
        if missing > len(self.free_pages):
            return False
        request.pages += [self.free_pages.pop() for _ in range(missing)]
        return True
