"""Finds a sequence's cache entries in the KV pool. See kernels/paging.py for the pool's layout."""

import triton
import triton.language as tl

from kogtune.kernels import paging, vendor
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.sync.cta_index import CTAIndex
from kogtune.kernels.compiler import record

PAGE_SIZE = tl.constexpr(paging.PAGE_SIZE)
_NO_WINDOW = tl.constexpr(-(2**30))


@record
class CachedHead:
    """One KV head of one batch row's sequence, in one layer."""

    table: tl.tensor  # the address of its page table
    first_page: tl.tensor  # where its page 0 is, with the pool seen as `[pages of every layer and plane, ...]`
    window_start: tl.tensor  # where the layer's sliding window begins, which may be before position 0
    oldest: tl.tensor  # the first position in the window
    position: tl.tensor  # the row's own
    machine: tl.constexpr

    @triton.jit
    def holds(self, positions: tl.tensor) -> tl.tensor:
        """Return whether these positions are before the row's own, and within its window."""
        return (positions >= self.oldest) & (positions < self.position)

    @triton.jit
    def page(self, positions: tl.tensor) -> tl.tensor:
        """Return the page of the pool that holds each position. One that is out of range gets the newest page."""
        machine: tl.constexpr = self.machine
        entry = tl.minimum(positions.to(tl.uint32) // PAGE_SIZE, self.position.to(tl.uint32) // PAGE_SIZE)
        return self.first_page + vendor.read_constant(machine, self.table + entry)

    @triton.jit
    def offsets(self, cta: CTA, positions: tl.tensor) -> tl.tensor:
        """Return the offsets of these positions' entries from the start of the pool."""
        slots = self.page(positions).to(tl.uint32) * PAGE_SIZE + positions.to(tl.uint32) % PAGE_SIZE
        return slots.to(tl.int64) * cta.attention.plane_width

    @triton.jit
    def load(self, cta: CTA, positions: tl.tensor, real: tl.tensor, dim: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
        """Load the keys and values of the `real` positions, and zeros for the others."""
        return load_entries(
            cta, self.offsets(cta, positions), within_entry(cta, dim), real & (dim < cta.attention.head_dim)
        )

    @triton.jit
    def prefetch(self, cta: CTA, positions: tl.tensor, wanted: tl.tensor, dim: tl.tensor) -> None:
        machine: tl.constexpr = self.machine
        entries = self.offsets(cta, positions) + within_entry(cta, dim)
        real = wanted & self.holds(positions) & (dim < cta.attention.head_dim) & (dim % 4 == 0)
        vendor.prefetch(machine, cta.cache.k + entries, real)
        vendor.prefetch(machine, cta.cache.v + entries, real)


@triton.jit
def within_entry(cta: CTA, dim: tl.tensor) -> tl.tensor:
    """Return the offsets of a head's dimensions from its entry in its first plane."""
    width: tl.constexpr = cta.attention.plane_width
    if cta.attention.head_planes > 1:
        return dim // width * (cta.cache.pages.to(tl.int64) * (PAGE_SIZE * width)) + dim % width
    else:
        return dim


@triton.jit
def load_entries(cta: CTA, first: tl.tensor, within: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Load keys and values. The fences in `grid_argmax` order this launch's earlier writes before these loads."""
    keys = tl.load(cta.cache.k + first + within, mask=mask, other=0.0, cache_modifier=".cg")
    return keys, tl.load(cta.cache.v + first + within, mask=mask, other=0.0, cache_modifier=".cg")


@record
class PageTables:
    """The part of a launch's arguments that leads from a layer and a batch row to its pages."""

    tables: tl.tensor
    length: tl.tensor
    pool_pages: tl.tensor
    places: tl.tensor
    windows: tl.tensor
    index: CTAIndex
    machine: tl.constexpr

    @triton.jit
    def head(
        self, attention: tl.constexpr, layer: tl.tensor, row: tl.tensor, kv_head: tl.tensor, position: tl.tensor
    ) -> CachedHead:
        plan: tl.constexpr = self.index.plan
        machine: tl.constexpr = self.machine
        table, place, start = row * plan.cache_layout.tables, layer, _NO_WINDOW
        if plan.cache_layout.tables > 1:
            table += vendor.read_constant(machine, self.places + 2 * layer)
            place = vendor.read_constant(machine, self.places + 2 * layer + 1)
        if plan.dims.windowed:
            window = vendor.read_constant(machine, self.windows + layer)
            start = tl.where(window > 0, position + 1 - window, start)
        first_page = (
            self.index.stack_index(place) * plan.dims.planes + kv_head * attention.head_planes
        ) * self.pool_pages
        return CachedHead(self.tables + table * self.length, first_page, start, tl.maximum(start, 0), position, machine)


@triton.jit
def page_tables(cta: CTA) -> PageTables:
    machine: tl.constexpr = cta.exchange.routes.shape.machine
    batch, cache, windows = cta.batch, cta.cache, cta.model.windows
    return PageTables(batch.page_tables, batch.table_length, cache.pages, cache.places, windows, cta.index, machine)
