"""Hands out the state pool's slots, and keeps the states that later prompts may start from.

A state can't be cut back, so a prompt can reuse cached pages only up to a position where a *snapshot* of the state was
kept. A sequence works on a copy, so any snapshot can be evicted at any time, and a new sequence always gets a slot.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from kogtune.engine.kvcache.prefix_cache import TokenChain


class _Snapshot(NamedTuple):
    slot: int
    length: int
    writer: int  # the id of a `TokenChain`


class Snapshots:
    def __init__(self, slots: int) -> None:
        self._free = list(reversed(range(slots)))
        self._kept: OrderedDict[bytes, _Snapshot] = OrderedDict()  # by prefix; the least recently used first

    def lengths(self, chain: TokenChain, limit: int, foreign_limit: int) -> list[int]:
        """Return the lengths of a chain's prefixes that have a snapshot, the longest first.

        The limits are those of `PrefixCache.match`.
        """
        allowed = (
            (prefix, kept.length)
            for prefix, kept in self._kept.items()
            if kept.length <= (limit if kept.writer == chain.id else min(limit, foreign_limit))
        )
        return sorted((length for prefix, length in allowed if chain.hash_of(length) == prefix), reverse=True)

    def use(self, chain: TokenChain, lengths: Iterable[int]) -> list[int]:
        """Mark the snapshots of these prefixes as used, in order, and return the slots of those that exist."""
        found = [prefix for prefix in map(chain.hash_of, lengths) if prefix in self._kept]
        for prefix in found:
            self._kept.move_to_end(prefix)
        return [self._kept[prefix].slot for prefix in found]

    def allocate(self) -> int:
        """Return a free slot, or else that of the least recently used snapshot."""
        return self._free.pop() if self._free else self._kept.popitem(last=False)[1].slot

    def keep(self, chain: TokenChain, length: int, slot: int) -> None:
        """Take over a slot that holds the state after `length` tokens. An older snapshot of them stays in its place."""
        if self.use(chain, [length]):
            self.release(slot)
        else:
            self._kept[chain.hash_of(length)] = _Snapshot(slot, length, chain.id)

    def release(self, slot: int) -> None:
        self._free.append(slot)

    def clear(self) -> None:
        while self._kept:
            self.release(self._kept.popitem()[1].slot)
