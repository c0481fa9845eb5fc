"""One data replica's pages, and the prefix cache that lets requests share them."""

import hashlib
import itertools
from array import array
from collections import Counter, OrderedDict
from collections.abc import Container, Sequence
from typing import NamedTuple

from forest_jax.engine.scheduler.window_pool import WindowPool


def extend_hashes(hashes: list[bytes], tokens: Sequence[int], pages: int, page_size: int, salt: bytes = b"") -> None:
    """Hash a text's first pages, each by all its tokens so far and the next one, which some drafters have read.

    The chain starts from `salt`. Pages, windows, saved states and the choice of replica all go by these hashes.
    """
    for page in range(len(hashes), pages):
        parent = hashes[-1] if hashes else salt
        content = array("i", tokens[page * page_size : (page + 1) * page_size + 1]).tobytes()
        hashes.append(hashlib.sha256(parent + content).digest())


class PrefixHit(NamedTuple):
    """What the prefix cache has of one text.

    Attributes:
        pages: those that can be reused.
        drafted: how many of them the drafter has filled too.
        saved_state: the place of the recurrent state after them, if the model has one.
        matched: how many pages are cached, with those that cannot be reused for lack of a saved state or a window.
    """

    pages: list[int]
    drafted: int
    saved_state: int | None
    matched: int


class PagePool:
    """A page that nobody uses keeps its content until it is needed, the least recently used first.

    Recurrent layers keep no pages, so with `saved_states` a prefix counts only up to a state that was saved. With
    `windows`, it counts only up to a place whose window is still there.
    """

    def __init__(self, count: int, saved_states: int, windows: WindowPool | None = None) -> None:
        self.windows = windows
        self._count = count
        self._saved_states = saved_states
        self._ref_counts = Counter[int]()
        self._free = OrderedDict.fromkeys(range(count))  # the next to be allocated comes first
        self.reset_prefix_cache()

    def reset_prefix_cache(self) -> None:
        """Stop offering any page or saved state."""
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._drafted: set[int] = set()
        self._states: OrderedDict[bytes, int] = OrderedDict()  # the least recently used comes first
        for page in self._free if self.windows else ():
            self._forget_window(page)

    @property
    def available(self) -> int:
        """The number of pages that no request holds."""
        return len(self._free)

    @property
    def usage(self) -> float:
        """The share of the pages that requests hold, or that of the window pages if it is greater."""
        of_windows = self.windows.available / self.windows.sizes.pages if self.windows else 1
        return 1 - min(self.available / self._count, of_windows)

    def available_beside(self, hit: PrefixHit) -> int:
        """How many of them would be left after `share`."""
        return self.available - len(self._free.keys() & hit.pages)

    def allocate(self, count: int) -> list[int]:
        """Take pages for one request to write, and evict what they held."""
        pages = [self._free.popitem(last=False)[0] for _ in range(count)]
        for page in pages:
            if page in self._hash_of:
                del self._page_of[self._hash_of.pop(page)]
            self._drafted.discard(page)
            self._forget_window(page)
            self._ref_counts[page] += 1
        return pages

    def free(self, pages: Sequence[int]) -> None:
        """Give back a request's pages. Its last ones are evicted first, since its first can serve without them."""
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                self._free[page] = None
                if page not in self._hash_of:
                    self._reuse_first(page)

    def find(self, hashes: Sequence[bytes]) -> PrefixHit:
        """Look up the longest prefix of these pages that can be reused."""
        matched = _count_leading(hashes, self._page_of)
        pages = [self._page_of[page_hash] for page_hash in hashes[:matched]]
        points = self.windows.resume_points(pages) if self.windows else range(matched + 1)
        usable = matched
        while usable and (usable not in points or (self._saved_states and hashes[usable - 1] not in self._states)):
            usable -= 1
        del pages[usable:]
        saved_state = self._states.get(hashes[usable - 1]) if usable else None
        return PrefixHit(pages, _count_leading(pages, self._drafted), saved_state, matched)

    def share(self, hit: PrefixHit) -> None:
        """Give one more request these pages."""
        self._ref_counts.update(hit.pages)
        for page in hit.pages:
            self._free.pop(page, None)
        if hit.saved_state is not None:
            self._states.move_to_end(self._hash_of[hit.pages[-1]])

    def cache_page(self, page: int, page_hash: bytes) -> None:
        """Offer a page that the target has filled. If another has the same content, that one stays.

        But it gives way if it has lost its window page or soon will, since only a new page can bring one back.
        """
        other = self._page_of.get(page_hash)
        if other is not None:
            if not self.windows or self.windows.keeps(other) or not self.windows.is_lent_to(page):
                return
            del self._hash_of[other]
            if other in self._free:
                self._reuse_first(other)
        self._page_of[page_hash] = page
        self._hash_of[page] = page_hash

    def mark_drafted(self, pages: Sequence[int]) -> None:
        """Note that the drafter has filled its part of these pages."""
        self._drafted.update(pages)

    def place_for_state(self, page_hash: bytes) -> int:
        """Return where to save the recurrent state at the end of the page with this hash."""
        if page_hash in self._states:
            place = self._states.pop(page_hash)
        elif len(self._states) < self._saved_states:
            place = len(self._states)
        else:
            _, place = self._states.popitem(last=False)
        self._states[page_hash] = place
        return place

    def _reuse_first(self, page: int) -> None:
        self._free.move_to_end(page, last=False)
        self._forget_window(page)

    def _forget_window(self, page: int) -> None:
        if self.windows:
            self.windows.forget(page)


def _count_leading(items: Sequence[object], known: Container[object]) -> int:
    return len(list(itertools.takewhile(known.__contains__, items)))
