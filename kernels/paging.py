"""Describes how the KV pool is cut into pages, and which page table each layer uses.

The pool's keys and values are each `[layers per table, planes, pages * PAGE_SIZE, head_dim]`. A plane holds one KV
head, and a global head that is several times as wide lies across that many adjacent planes.

Layers with the same sliding window are dealt into equal groups, and each group has its own page table. So every page
has the same size, and a group with a window can give its old pages back while the others keep theirs.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from math import gcd

from kogtune.kernels.dimensions import ceil_div
from kogtune.kernels.hardware import MMA_COLUMNS

PAGE_SIZE = 64  # positions; no config changes it, so the cache outlives a change of config
NULL_PAGE = 0  # fills a table where it has no page; padding is written there, and nothing in it is ever used
MAX_BATCH = MMA_COLUMNS


def pages_for(positions: int) -> int:
    """Return how many pages of one table hold the first `positions` positions."""
    return ceil_div(positions, PAGE_SIZE)


@dataclass(frozen=True)
class CacheLayout:
    """Where each layer's keys and values are. It counts only the layers that have attention.

    `windows` has each one's sliding window, or 0 for none.
    """

    windows: tuple[int, ...]

    @cached_property
    def layers_per_table(self) -> int:
        return gcd(*Counter(self.windows).values())

    @property
    def tables(self) -> int:
        return len(self.windows) // self.layers_per_table

    @cached_property
    def table_windows(self) -> tuple[int, ...]:
        """The sliding window of each table's layers."""
        return tuple(sorted(self.windows)[:: self.layers_per_table])

    @cached_property
    def places(self) -> tuple[tuple[int, int], ...]:
        """For each layer, its table and its index on the pool's first axis."""
        by_window = sorted(range(len(self.windows)), key=self.windows.__getitem__)
        return tuple(divmod(by_window.index(layer), self.layers_per_table) for layer in range(len(self.windows)))
