"""Copies of the exchange's buffers, one near each chiplet. Writers write them all, and a reader polls its own.

Each 4 KiB page of memory has a home chiplet, which the host finds by timing. A copy is pieced together from pages
with one home, so a table says where its pages lie. Every copy holds the same words, so a wrong table of sites
costs only time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.compiler import Constants, record
from kogtune.kernels.dimensions import ceil_div, power_of_two_above
from kogtune.kernels.vendor import Machine

PAGE_WORDS = 1024
_PAGE_BITS = tl.constexpr(10)
_LEAST_SPARE_PAGES = 128  # fewer don't show the chiplets clearly


@dataclass(frozen=True)
class RouteShape(Constants):
    """The workspace opens with the buffers as planned, and the pages that copies may take follow them.

    The table holds the copy that each site polls. Then, for each copy, it holds how many words each page has moved.
    """

    copies: int
    pages: int  # in one copy; a power of two, so that an offset outside a mask can't lead outside the table
    machine: Machine

    @classmethod
    def holding(cls, words: int, copies: int, machine: Machine) -> "RouteShape":
        return cls(copies, power_of_two_above(ceil_div(words, PAGE_WORDS)), machine)

    @property
    def workspace_words(self) -> int:
        """Homes aren't dealt evenly, so there are twice the pages that the copies need."""
        spare = max(2 * self.copies * self.pages, _LEAST_SPARE_PAGES) if self.copies > 1 else 0
        return (self.pages + spare) * PAGE_WORDS

    def table(self, site_groups: Mapping[int, int], homes: Sequence[int], far: bool = False) -> list[int] | None:
        """`homes` has the group of each page of the workspace. None if a group is home to too few."""
        table = [(site_groups.get(site, 0) + far) % self.copies for site in range(vendor.SITES.value)]
        for copy in range(self.copies):
            taken = [page for page in range(self.pages, len(homes)) if homes[page] == copy][: self.pages]
            if len(taken) < self.pages:
                return None
            table += [(page - planned) * PAGE_WORDS for planned, page in enumerate(taken)]
        return table


@record
class Routes:
    workspace: tl.tensor
    table: tl.tensor  # never read if there is one copy
    polled: tl.tensor  # this program's copy
    start: tl.tensor  # of its lane's buffers
    shape: tl.constexpr

    @triton.jit
    def starting_at(self, start: tl.tensor) -> "Routes":
        return Routes(self.workspace, self.table, self.polled, start, self.shape)

    @triton.jit
    def unrouted(self, offset: tl.constexpr) -> tl.tensor:
        """The address of a buffer that has no copies."""
        return self.workspace + (self.start + offset)

    @triton.jit
    def in_copy(self, copy: tl.tensor, offsets: tl.tensor) -> tl.tensor:
        """The addresses of planned offsets. An aligned group of four words stays together."""
        offsets += self.start
        if self.shape.copies > 1:
            moves = self.table + (vendor.SITES + copy * self.shape.pages)
            page = (offsets >> _PAGE_BITS) & (self.shape.pages - 1)
            machine: tl.constexpr = self.shape.machine
            offsets += vendor.read_constant(machine, moves + page)
        return self.workspace + offsets

    @triton.jit
    def to_poll(self, offsets: tl.tensor) -> tl.tensor:
        return self.in_copy(self.polled, offsets)


@triton.jit
def find_routes(workspace: tl.tensor, table: tl.tensor, build: tl.constexpr) -> Routes:
    """`build.routes` is a `RouteShape`."""
    shape: tl.constexpr = build.routes
    polled = tl.cast(0, tl.int32)
    if shape.copies > 1:
        machine: tl.constexpr = shape.machine
        polled = vendor.read_constant(machine, table + vendor.site(machine))
    return Routes(workspace, table, polled, tl.cast(0, tl.int32), shape)
