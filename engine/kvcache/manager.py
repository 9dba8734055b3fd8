"""Gives each sequence its pages, from the pool or from the prefix cache, and takes them back.

A model with DeltaNet also needs a slot for each sequence's state, which snapshots.py provides.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from kogtune.engine.kvcache.page_pool import PagePool
from kogtune.engine.kvcache.prefix_cache import Hit, PrefixCache, TokenChain, first_page
from kogtune.engine.kvcache.snapshots import Snapshots
from kogtune.kernels.paging import NULL_PAGE, PAGE_SIZE, pages_for, window_pages


class Copier(Protocol):
    def copy_page(self, source: int, target: int) -> None: ...

    def copy_state(self, source: int, target: int) -> None: ...


@dataclass(eq=False)
class Allocation:
    """One sequence's pages. Only the `KVCacheManager` changes it."""

    chain: TokenChain
    prompt_length: int = 0
    forks: tuple[int, ...] = ()  # the lengths at which its state is worth a snapshot
    tables: list[list[int]] = field(default_factory=list)  # as `PageTables`; empty while it holds nothing
    computed: int = 0  # how many tokens have their keys and values written
    state: int = 0  # its slot in the state pool, if `has_state`
    has_state: bool = False

    @property
    def width(self) -> int:
        """The length of each table."""
        return len(self.tables[0]) if self.tables else 0


class KVCacheManager:
    def __init__(self, pool_pages: int, windows: tuple[int, ...], chunk: int, state_slots: int = 0) -> None:
        """`windows` has each table's sliding window, and `chunk` is the most tokens that are prefilled at once."""
        self._windows, self._chunk = windows, chunk
        self.pool = PagePool(pool_pages)
        self.cache = PrefixCache(self.pool, windows)
        self.snapshots = Snapshots(state_slots) if state_slots else None

    @property
    def cached_pages(self) -> int:
        """The pages that only the prefix cache holds."""
        return len(self.cache.evictable)

    @property
    def available_pages(self) -> int:
        """The pages that are free or can be evicted."""
        return self.pool.free_pages + self.cached_pages

    @property
    def used_pages(self) -> int:
        """The pages that sequences hold."""
        return max(self.pool.size - 1 - self.available_pages, 0)  # another thread may count a page that is moving twice

    def pages_to_grow(self, allocation: Allocation, end: int) -> int:
        """Return how many pages `grow` would take."""
        return max(pages_for(end) - allocation.width, 0) * len(self._windows)

    def pages_to_reach(self, allocation: Allocation, end: int) -> int:
        """Return how many more pages it holds at its peak on the way to `end`. A surplus makes this negative."""
        held = sum(allocation.width - first_page(window, allocation.computed) for window in self._windows)
        return self._peak_pages(allocation.computed, end) - held

    def pages_to_start(self, hit: Hit, end: int) -> int:
        """Return how many of the available pages a new sequence takes at its peak on the way from `hit` to `end`."""
        whole = hit.length // PAGE_SIZE
        in_use = sum(it != NULL_PAGE and it not in self.cache.evictable for row in hit.tables for it in row[:whole])
        copied = len(self._windows) if hit.length % PAGE_SIZE else 0
        return self._peak_pages(hit.length, end) - in_use + copied

    def match(self, chain: TokenChain, limit: int, foreign_limit: int) -> Hit:
        """Like `PrefixCache.match`. With a state, the prefix must also end at a snapshot."""
        if not self.snapshots:
            return self.cache.match(chain, limit, foreign_limit)
        lengths = *self.snapshots.lengths(chain, limit, foreign_limit), 0
        hits = ((length, self.cache.match(chain, length, foreign_limit)) for length in lengths)
        return next(hit for length, hit in hits if hit.length == length)

    def attach(self, allocation: Allocation, hit: Hit, copier: Copier) -> None:
        """Start a sequence from a hit. It shares the whole pages, and gets copies of what it will write to."""
        allocation.tables, allocation.computed = hit.tables, hit.length
        for _, index, pages in self._held(allocation):
            self.cache.retain(pages[index])
        for pages in allocation.tables if hit.length % PAGE_SIZE else ():
            source, pages[-1] = pages[-1], self._allocate()
            try:
                copier.copy_page(source, pages[-1])
            finally:
                self.cache.release(source)
        if self.snapshots:
            # Its forks outlive the snapshot that it starts from, which its own end will supersede.
            sources = self.snapshots.use(allocation.chain, (hit.length, *allocation.forks))
            allocation.state, allocation.has_state = self.snapshots.allocate(), True
            if hit.length:
                copier.copy_state(sources[0], allocation.state)

    def snapshot_if_at_fork(self, allocation: Allocation, copier: Copier) -> None:
        if self.snapshots and allocation.computed in allocation.forks:
            slot = self.snapshots.allocate()
            try:
                copier.copy_state(allocation.state, slot)
            except BaseException:
                self.snapshots.release(slot)
                raise
            self.snapshots.keep(allocation.chain, allocation.computed, slot)

    def drop_state(self, allocation: Allocation) -> None:
        """Give back the state's slot, and keep no snapshot in it."""
        if self.snapshots and allocation.has_state:
            self.snapshots.release(allocation.state)
        allocation.has_state = False

    def grow(self, allocation: Allocation, end: int) -> None:
        """Add pages for the positions before `end`, evicting if need be. The caller checks that there are enough."""
        allocation.tables = allocation.tables or [[] for _ in self._windows]
        for _ in range(allocation.width, pages_for(end)):
            for pages in allocation.tables:
                pages.append(self._allocate())

    def advance(self, allocation: Allocation, computed: int) -> None:
        """Cache the newly written tokens, and give back the pages after them and those that have left a window."""
        before, allocation.computed = allocation.computed, computed
        # A chat's next turn often branches off near the prompt's end, as when a template drops the reasoning.
        branch = allocation.prompt_length - PAGE_SIZE
        for table, (pages, window) in enumerate(zip(allocation.tables, self._windows, strict=True)):
            for index in range(before // PAGE_SIZE, pages_for(computed)):
                self.cache.insert(allocation.chain, table, index, computed, pages[index])
            for index in range(first_page(window, before), first_page(window, computed)):
                self.cache.release(pages[index], evict_first=index < first_page(window, branch))
                pages[index] = NULL_PAGE
            while len(pages) > pages_for(computed):
                self.cache.release(pages.pop())

    def free(self, allocation: Allocation, is_sound: bool = True) -> None:
        """Give back every page, the last first, so that a conversation is evicted from its end.

        Its state becomes a snapshot. Unless `is_sound`, nothing is added to the cache.
        """
        if self.snapshots and allocation.has_state and allocation.computed and is_sound:
            self.snapshots.keep(allocation.chain, allocation.computed, allocation.state)
            allocation.has_state = False
        self.drop_state(allocation)
        for table, index, pages in self._held(allocation):
            # A written page is uncached if another had the same tokens. That one is refreshed, or else replaced.
            if is_sound and pages[index] not in self.cache and index < pages_for(allocation.computed):
                self.cache.insert(allocation.chain, table, index, allocation.computed, pages[index])
            self.cache.release(pages[index])
        allocation.tables, allocation.computed = [], 0

    def clear(self) -> None:
        """Forget what every page and every snapshot holds."""
        self.cache.clear()
        if self.snapshots:
            self.snapshots.clear()

    def _allocate(self) -> int:
        if not self.pool.free_pages:
            self.cache.evict()
        return self.pool.allocate()

    def _peak_pages(self, computed: int, end: int) -> int:
        """Return the most pages that a sequence holds while it goes from `computed` to `end`, a chunk at a time."""
        spans = ((window, pages_for(end) - first_page(window, computed)) for window in self._windows)
        return sum(min(span, window_pages(window, self._chunk)) if window else span for window, span in spans)

    @staticmethod
    def _held(allocation: Allocation) -> Iterator[tuple[int, int, list[int]]]:
        """Yield the table, the index and the table's list for each page that it holds, the last first."""
        for index in reversed(range(allocation.width)):
            for table, pages in enumerate(allocation.tables):
                if pages[index] != NULL_PAGE:
                    yield table, index, pages
