"""Remembers which tokens each page holds, so that a prompt is prefilled only from where it differs.

As in vLLM, a page is found by a hash of the cache key and of every token before it. So there is no tree to keep, and
any page can be evicted alone. The pages under one hash are sorted by their tokens, which finds a partial match too.
"""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from itertools import compress, count
from operator import attrgetter, ne
from typing import NamedTuple

from kogtune.engine.kvcache.eviction import EvictionQueue
from kogtune.engine.kvcache.page_pool import PagePool
from kogtune.kernels.paging import NULL_PAGE, PAGE_SIZE, pages_for

_TOKEN_BYTES = array("i").itemsize
_CONTENT = attrgetter("content")
_chain_ids = count()

_Match = tuple[int, int]  # how many tokens match, and in which page


def first_page(window: int, position: int) -> int:
    """Return the index of the first page that a query at `position` attends to. A window of 0 means none."""
    return max(position + 1 - window, 0) // PAGE_SIZE if window else 0


class TokenChain:
    """One sequence's tokens, as the prefix cache names them. The list may grow, but not otherwise change."""

    def __init__(self, tokens: Sequence[int], key: str | None) -> None:
        self.id, self._tokens, self._packed = next(_chain_ids), tokens, array("i", tokens)
        self.key = hashlib.sha256(ascii(key).encode()).digest()  # cached pages outlive a request, whose key may be huge
        self._hashes = [self.key]

    def content(self, index: int, end: int) -> bytes:
        """Return the tokens of page `index`, without those from position `end` on."""
        if len(self._packed) < end:
            self._packed.extend(self._tokens[len(self._packed) :])
        return self._packed[index * PAGE_SIZE : min((index + 1) * PAGE_SIZE, end)].tobytes()

    def hash_before(self, index: int) -> bytes:
        """Return the hash of the cache key and of the tokens before page `index`."""
        for known in range(len(self._hashes), index + 1):
            self._hashes.append(hashlib.sha256(self._hashes[-1] + self.content(known - 1, known * PAGE_SIZE)).digest())
        return self._hashes[index]

    def hash_of(self, length: int) -> bytes:
        """Return a hash of the cache key and of the first `length` tokens."""
        index = length // PAGE_SIZE
        return hashlib.sha256(self.hash_before(index) + self.content(index, length)).digest()


class Hit(NamedTuple):
    """A cached prefix. Its last page may match only in part, and pages before a table's window are NULL_PAGE."""

    length: int
    tables: list[list[int]]


class _Entry(NamedTuple):
    page: int
    content: bytes  # the page's valid tokens; its writer may still be adding more
    place: tuple[int, bytes]  # its table, and the hash of what comes before it
    key: bytes
    writer: int  # the id of a `TokenChain`


class PrefixCache:
    """Holds a reference to each page that it knows. Sequences take and drop theirs through `retain` and `release`."""

    def __init__(self, pool: PagePool, windows: Sequence[int]) -> None:
        """`windows` has each table's sliding window."""
        self._pool, self._windows = pool, windows
        self._entries: dict[int, _Entry] = {}
        self._places: dict[tuple[int, bytes], list[_Entry]] = {}  # sorted, and no content is a prefix of another
        self.evictable = EvictionQueue()

    def __contains__(self, page: int) -> bool:
        return page in self._entries

    def match(self, chain: TokenChain, limit: int, foreign_limit: int) -> Hit:
        """Return the longest cached prefix of at most `limit` tokens, for which each table has its window's pages.

        From `foreign_limit` on, only pages that this chain wrote count. Another's may differ in the last bits.
        """
        tables, width = [], pages_for(limit)
        for table, window in enumerate(self._windows):
            matches: list[_Match] = []
            for index in range(width):
                place, content = (table, chain.hash_before(index)), chain.content(index, limit)
                matches.append(self._find(place, content, chain.id, foreign_limit - index * PAGE_SIZE))
                if matches[-1][0] < PAGE_SIZE and not window:  # such a table needs every earlier page
                    width = index + 1
                    break
            tables.append(matches)
        length = next(filter(None, (self._usable_end(tables, index) for index in reversed(range(width)))), 0)
        hit = Hit(length, [])
        for matches, window in zip(tables, self._windows, strict=True):
            first = first_page(window, length)
            hit.tables.append([NULL_PAGE] * first + [page for _, page in matches[first : pages_for(length)]])
        return hit

    def insert(self, chain: TokenChain, table: int, index: int, end: int, page: int) -> None:
        """Record that `page` is the chain's page `index` in this table, and is valid before position `end`."""
        content, place = chain.content(index, end), (table, chain.hash_before(index))
        entries = self._places.get(place, [])
        at = bisect_left(entries, content, key=_CONTENT)
        if at < len(entries) and entries[at].content.startswith(content):
            if entries[at].page in self.evictable:  # this one stands in for the chain's page, so it counts as used
                self.evictable.push(entries[at].page, chain.key)
            return
        if at and content.startswith(entries[at - 1].content):
            at -= 1
            self._remove(entries[at].page)
        self._pool.retain(page)
        self._entries[page] = _Entry(page, content, place, chain.key, chain.id)
        self._places.setdefault(place, []).insert(at, self._entries[page])

    def retain(self, page: int) -> None:
        self._pool.retain(page)
        self.evictable.discard(page)

    def release(self, page: int, evict_first: bool = False) -> None:
        """Drop a sequence's reference to any page. A cached one can be evicted once no sequence holds it."""
        self._pool.release(page)
        if (entry := self._entries.get(page)) and self._pool.references(page) == 1:
            self.evictable.push(page, entry.key, evict_first)

    def evict(self) -> None:
        """Free one page."""
        self._remove(self.evictable.first())

    def clear(self) -> None:
        for page in list(self._entries):
            self._remove(page)

    def _usable_end(self, tables: list[list[_Match]], index: int) -> int:
        """Return where a hit whose last page is `index` ends, or 0 if a table lacks a page in its window there."""
        if not (matched := min(matches[index][0] for matches in tables)):
            return 0
        end = index * PAGE_SIZE + matched
        for matches, window in zip(tables, self._windows, strict=True):
            if window and any(tokens < PAGE_SIZE for tokens, _ in matches[first_page(window, end) : index]):
                return 0
        return end

    def _find(self, place: tuple[int, bytes], content: bytes, writer: int, foreign_limit: int) -> _Match:
        """Return the page at this place that shares the most tokens with `content`."""
        entries, best = self._places.get(place, ()), (0, NULL_PAGE)
        if len(entries) == 1 and entries[0].content == content and foreign_limit >= PAGE_SIZE:  # most of a long hit
            return len(content) // _TOKEN_BYTES, entries[0].page
        at = bisect_left(entries, content, key=_CONTENT)
        for entry in entries[max(at - 1, 0) : at + 1]:  # in sorted order, the longest match is a neighbour
            matched = _common_bytes(entry.content, content) // _TOKEN_BYTES
            if (matched := matched if entry.writer == writer else min(matched, foreign_limit)) > best[0]:
                best = matched, entry.page
        return best

    def _remove(self, page: int) -> None:
        entry = self._entries.pop(page)
        entries = self._places[entry.place]
        del entries[bisect_left(entries, entry.content, key=_CONTENT)]
        if not entries:
            del self._places[entry.place]
        self.evictable.discard(page)
        self._pool.release(page)


def _common_bytes(one: bytes, other: bytes) -> int:
    if one.startswith(other):
        return len(other)
    return next(compress(count(), map(ne, one, other)), len(one))
