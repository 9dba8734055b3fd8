"""Decides which cached page is evicted next."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field

# A cache key keeps its share of the pool only while it is in use. Otherwise dead keys would crowd out the live ones.
KEY_LIFETIME_S = 300
MAX_LIVE_KEYS = 64


@dataclass
class _Share:
    pages: OrderedDict[int, None] = field(default_factory=OrderedDict)  # least recently used first
    used_at: float = 0.0


class EvictionQueue:
    """The pages that only the prefix cache holds. They leave in this order:

    1. Pages that fell out of a sliding window well before the end of their prompt.
    2. Pages of a cache key that is no longer in use.
    3. Pages of the key that has the most, least recently used first. So one key's traffic can't wipe another's.
    """

    def __init__(self) -> None:
        self._unlikely: OrderedDict[int, None] = OrderedDict()
        self._shares: OrderedDict[bytes, _Share] = OrderedDict()  # least recently used first; none is empty
        self._keys: dict[int, bytes] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, page: int) -> bool:
        return page in self._keys

    def push(self, page: int, key: bytes, evict_first: bool = False) -> None:
        """Add a page as the most recently used, or move it there."""
        self.discard(page)
        self._keys[page] = key
        if evict_first:
            self._unlikely[page] = None
            return
        share = self._shares[key] = self._shares.get(key) or _Share()
        self._shares.move_to_end(key)
        share.pages[page], share.used_at = None, time.monotonic()

    def discard(self, page: int) -> None:
        if page not in self._keys:
            return
        key = self._keys.pop(page)
        if page in self._unlikely:
            del self._unlikely[page]
            return
        del self._shares[key].pages[page]
        if not self._shares[key].pages:
            del self._shares[key]

    def first(self) -> int:
        """Return the page to evict next."""
        if self._unlikely:
            return next(iter(self._unlikely))
        share = next(iter(self._shares.values()))
        if len(self._shares) <= MAX_LIVE_KEYS and time.monotonic() < share.used_at + KEY_LIFETIME_S:
            share = max(self._shares.values(), key=lambda it: len(it.pages))
        return next(iter(share.pages))
