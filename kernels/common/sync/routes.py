"""Addresses the copies of the polled buffers, one near each chiplet. Writers write all; a reader polls the nearest.

Each 4 KiB page of memory has a home chiplet, which the host finds by timing. A copy is made of pages with the same
home, and the route table says where they are. A site is an SM, or an XCD on AMD. Every copy holds the same words, so
assigning a site to the wrong copy costs only time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.compiler import Constants, record
from kogtune.kernels.dimensions import ceil_div, power_of_two_above
from kogtune.kernels.hardware import PAGE_WORDS
from kogtune.kernels.vendor import Machine

_PAGE_BITS = tl.constexpr(10)
_LEAST_SPARE_PAGES = 128  # with fewer pages, timing doesn't separate the chiplets clearly


@dataclass(frozen=True)
class RouteShape(Constants):
    """The sizes of the workspace and of the route table.

    The workspace starts with the buffers as planned, followed by spare pages for the copies. The table first holds the
    copy that each site polls. Then, for each copy, it holds how many words each page lies from its planned place.
    """

    copies: int
    pages: int  # in one copy; a power of two, so that a masked-off offset can't index past the table
    machine: Machine

    @classmethod
    def holding(cls, words: int, copies: int, machine: Machine) -> "RouteShape":
        return cls(copies, power_of_two_above(ceil_div(words, PAGE_WORDS)), machine)

    @property
    def workspace_words(self) -> int:
        """The workspace's size. Homes are spread unevenly, so it has twice the spare pages that the copies need."""
        spare = max(2 * self.copies * self.pages, _LEAST_SPARE_PAGES) if self.copies > 1 else 0
        return (self.pages + spare) * PAGE_WORDS

    def table(self, site_groups: Mapping[int, int], homes: Sequence[int], far: bool = False) -> list[int] | None:
        """Return the route table, or None if some chiplet is home to too few pages.

        `homes` gives the chiplet of each page of the workspace. With `far`, each site polls another chiplet's copy.
        """
        table = [(site_groups.get(site, 0) + far) % self.copies for site in range(vendor.SITES.value)]
        for copy in range(self.copies):
            taken = [page for page in range(self.pages, len(homes)) if homes[page] == copy][: self.pages]
            if len(taken) < self.pages:
                return None
            table += [(page - planned) * PAGE_WORDS for planned, page in enumerate(taken)]
        return table


@record
class Routes:
    """Turns a lane's planned offsets into addresses, for one CTA."""

    workspace: tl.tensor
    table: tl.tensor  # never read if there is one copy
    polled: tl.tensor  # the copy that this CTA polls
    start: tl.tensor  # the offset of its lane's buffers
    shape: tl.constexpr

    @triton.jit
    def starting_at(self, start: tl.tensor) -> "Routes":
        return Routes(self.workspace, self.table, self.polled, start, self.shape)

    @triton.jit
    def unrouted(self, offset: tl.tensor) -> tl.tensor:
        """Return the address of a buffer that has no copies."""
        return self.workspace + (self.start + offset)

    @triton.jit
    def in_copy(self, copy: tl.tensor, offsets: tl.tensor, in_groups: tl.constexpr = False) -> tl.tensor:
        """Return the addresses of planned offsets in one copy.

        An aligned group of four words stays contiguous. With `in_groups`, the last of three axes is made of such
        groups, and Triton is told so, in order that each takes one route and one store.
        """
        offsets += self.start
        if self.shape.copies > 1:
            moves = self.table + (vendor.SITES + copy * self.shape.pages)
            page = (offsets >> _PAGE_BITS) & (self.shape.pages - 1)
            machine: tl.constexpr = self.shape.machine
            offsets += vendor.read_constant(machine, moves + page)
            if in_groups:
                offsets = tl.max_contiguous(tl.multiple_of(offsets, [1, 1, 4]), [1, 1, 4])
        return self.workspace + offsets

    @triton.jit
    def to_poll(self, offsets: tl.tensor) -> tl.tensor:
        return self.in_copy(self.polled, offsets)

    @triton.jit
    def to_poll_from(self, first: tl.tensor, indices: tl.tensor) -> tl.tensor:
        """Like `to_poll(first + indices)`, with one route a page. `first` starts a page, or has them all in its own."""
        return self.to_poll(first + (indices >> _PAGE_BITS << _PAGE_BITS)) + (indices & (1 << _PAGE_BITS) - 1)


@triton.jit
def find_routes(workspace: tl.tensor, table: tl.tensor, build: tl.constexpr) -> Routes:
    """Return the routes for this CTA's site. `build.routes` must be a `RouteShape`."""
    shape: tl.constexpr = build.routes
    polled = tl.cast(0, tl.int32)
    if shape.copies > 1:
        machine: tl.constexpr = shape.machine
        polled = vendor.read_constant(machine, table + vendor.site(machine))
    return Routes(workspace, table, polled, tl.cast(0, tl.int32), shape)
