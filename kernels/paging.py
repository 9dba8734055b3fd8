"""Describes how the KV pool is cut into pages, and which page table each layer uses.

The pool's keys and values are each `[layers per table, planes, pages * PAGE_SIZE, head_dim]`. A plane holds one KV
head, and a global head that is several times as wide lies across that many adjacent planes.

Layers with the same sliding window are dealt into equal groups, and each group has its own page table. So every page
has the same size, and a group with a window can give its old pages back while the others keep theirs.
"""

from collections import Counter
from collections.abc import Iterable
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


def window_pages(window: int, chunk: int) -> int:
    """Return the most pages that a sliding window needs while `chunk` new positions are written."""
    return pages_for(window + chunk) + 1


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

    def least_pages(self, positions: int, chunk: int) -> list[int]:
        """Return the fewest pages of each table in which a sequence can reach `positions`, a `chunk` at a time."""
        whole = pages_for(positions)
        return [min(whole, window_pages(window, chunk)) if window else whole for window in self.table_windows]

    def deal(self, pages: Iterable[int], positions: int, chunk: int) -> list[list[int]]:
        """Return fixed page tables that take only `least_pages`. A page that has left its window is used again."""
        free, counts = iter(pages), self.least_pages(positions, chunk)
        tables: list[list[int]] = [[] for _ in counts]
        for index in range(pages_for(positions)):
            for table, count in zip(tables, counts, strict=True):
                table.append(next(free) if index < count else table[index - count])
        return tables
