"""Arranges a tile so that its weights stay in the thread that loaded them. The inputs are permuted to match.

A *piece* is the 16 bytes that one thread loads, and a quad of threads takes four adjacent ones. A tile of pieces is
`[threads, warps, pieces, values of a piece]`, because Triton deals a load's axes to threads in that order.
"""

import triton
import triton.language as tl

_DENSE_QUAD_COLUMNS = tl.constexpr(32)


@triton.jit
def pieces(build: tl.constexpr, matrix: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the row of each of a tile's pieces, and its place in that row.

    As in an MMA, a warp has eight rows and a slice of the columns. A load of packed rows then takes whole cache lines.
    """
    quad_columns: tl.constexpr = _DENSE_QUAD_COLUMNS if matrix.format is None else matrix.format.panel_columns
    quads: tl.constexpr = matrix.tile_width // quad_columns
    rows: tl.constexpr = min(matrix.tile_rows, 8)
    slices: tl.constexpr = min(quads, build.config.warps if matrix.batch_rows > 1 else build.threads // (4 * rows))
    each: tl.constexpr = quads // slices
    thread, warp, index = along(4 * rows, 0), along(slices, 1), along(matrix.tile_rows // rows * each, 2)
    return index // each * rows + thread // 4, (warp * each + index % each) * 4 + thread % 4


@triton.jit
def as_gemm_weights(matrix: tl.constexpr, values: tl.tensor) -> tl.tensor:
    """Return a tile of pieces as `[tile rows, tile width]`.

    The columns are in the order that gives a quad's threads four each in turn, which is how Triton feeds this MMA.
    """
    warps: tl.constexpr = values.shape[1]
    values = values.reshape(8, 4, warps, matrix.tile_rows // 8, matrix.tile_width // warps // 16, 4)
    return values.permute(3, 0, 2, 4, 1, 5).reshape(matrix.tile_rows, matrix.tile_width)


@triton.jit
def as_gemm_inputs(inputs: tl.tensor) -> tl.tensor:
    """Permute the columns of `[batch rows, tile width]` inputs to match `as_gemm_weights`."""
    return inputs.reshape(inputs.shape[0], inputs.shape[1] // 32, 4, 2, 4).permute(0, 1, 3, 2, 4).reshape(inputs.shape)


@triton.jit
def along(size: tl.constexpr, axis: tl.constexpr) -> tl.tensor:
    """Return indices along one of the four axes of a tile of pieces."""
    return tl.expand_dims(tl.arange(0, size), _other_axes(axis))


@triton.constexpr_function
def _other_axes(axis: int) -> list[int]:
    return [other for other in range(4) if other != axis]
