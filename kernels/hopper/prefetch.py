"""Prefetches weights into L2 while the ring is full.

The ring fills when the consumers wait long for an exchange, above all for attention, and then memory would stand idle.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kogtune.kernels import vendor
from kogtune.kernels.common.parameters import WEIGHT_BYTES
from kogtune.kernels.hopper import ptx
from kogtune.kernels.hopper.ring import Ring
from kogtune.kernels.plan import row_block_count, row_block_start

_WEIGHT_BYTES = gl.constexpr(WEIGHT_BYTES)
# A prefetch never reports that it has landed, so prefetches are paced by the clock, at about an SM's share of the
# bandwidth. A burst of them would delay the very polls that the consumers are waiting in.
_BYTES_PER_CYCLE = gl.constexpr(16)
_MACHINE = gl.constexpr(vendor.HOPPER)


@gluon.jit
def prefetch_while_full(
    ring: Ring,
    cursor: gl.tensor,
    weights: gl.tensor,
    matrix: gl.constexpr,
    cta: gl.tensor,
    tile: gl.tensor,
    prefetched: gl.tensor,
) -> gl.tensor:
    """Prefetch a CTA's tiles of a matrix from number `tile` on, until the ring has room. The producer calls this.

    The tiles before number `prefetched` are on their way already. Return its new value.
    """
    interval: gl.constexpr = matrix.tile_rows * matrix.tile_width * _WEIGHT_BYTES // _BYTES_PER_CYCLE
    limit = gl.minimum(tile + ring.shape.prefetch, row_block_count(matrix, cta) * matrix.tile_columns)
    prefetched, last = gl.maximum(prefetched, tile), vendor.cycles(_MACHINE)
    while (prefetched < limit) & ring.is_full(cursor):
        now = vendor.cycles(_MACHINE)
        if now - last >= interval:
            _prefetch_tile(weights, matrix, cta, prefetched)
            prefetched, last = prefetched + 1, now
    return prefetched


@gluon.jit
def _prefetch_tile(weights: gl.tensor, matrix: gl.constexpr, cta: gl.tensor, tile: gl.tensor) -> None:
    """Prefetch one tile, a row for each thread. Tiles are numbered in the order of `WeightStream.stream`."""
    group_tiles: gl.constexpr = matrix.group_blocks * matrix.tile_columns
    first, in_group = tile // group_tiles * matrix.group_blocks, tile % group_tiles
    size = gl.minimum(row_block_count(matrix, cta) - first, matrix.group_blocks)
    column = in_group // size * matrix.tile_width
    thread = gl.arange(0, max(matrix.tile_rows, 32), gl.BlockedLayout([1], [32], [1], [0]))
    row = row_block_start(matrix, cta, first + in_group % size) + thread
    size_bytes = gl.minimum(matrix.padded_width - column, matrix.tile_width) * _WEIGHT_BYTES
    wanted = (thread < matrix.tile_rows) & (row < matrix.rows)
    ptx.prefetch(weights + row.to(gl.int64) * matrix.padded_width + column, size_bytes, wanted)
