"""Multiplies a tile of quantised weights, which it unpacks in registers. kernels/formats.py has their layout.

A warp takes 128 columns at a time, so it holds whole groups. Codes become 16-bit values exactly, each group gets a
product of its own, and the scales apply to those products in fp32.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from kogtune.kernels.formats import SYMMETRIC_ZERO, WeightFormat
from kogtune.kernels.hopper import ptx
from kogtune.kernels.hopper.layouts import PACKED_COLUMNS, TURN_COLUMNS, as_operand, mma_layout
from kogtune.kernels.hopper.ring import Ring
from kogtune.kernels.plan import Tiled

_SYMMETRIC_ZERO = gl.constexpr(SYMMETRIC_ZERO)
_IN_ORDER = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))


@gluon.jit
def as_right(inputs: gl.tensor, matrix: gl.constexpr) -> gl.tensor:
    """View a tile width of inputs as the MMAs' right operands: `[groups, a group's columns, batch rows]`."""
    warps: gl.constexpr = gl.num_warps()
    group: gl.constexpr = _group_columns(matrix)
    rounds: gl.constexpr = matrix.tile_width // (warps * PACKED_COLUMNS)
    turns = inputs.reshape(inputs.shape[0], rounds, PACKED_COLUMNS // group, group // TURN_COLUMNS, warps, TURN_COLUMNS)
    return as_operand(turns.permute(2, 1, 4, 3, 5, 0).reshape(matrix.tile_width // group, group, inputs.shape[0]), 1)


@gluon.jit
def product(ring: Ring, stage: gl.tensor, matrix: gl.constexpr, inputs: gl.tensor) -> gl.tensor:
    """Return each warp's `[warps, rows, batch rows]` product of a stage's tile and `as_right` inputs."""
    held: gl.constexpr = matrix.format
    layout: gl.constexpr = mma_layout(gl.num_warps())
    words = _load_words(ring, stage, matrix)
    zeros = _SYMMETRIC_ZERO
    if matrix.has_group_scales:
        scales, zeros = _load_scales(ring, stage, matrix)
    if held.kind == "fp8":
        low, high = ptx.unpack_fp8(words, inputs.dtype)
        pairs = gl.join(low, high)
    else:
        if held.zero_points:
            zeros = gl.convert_layout(zeros, gl.SliceLayout(2, words.type.layout), assert_trivial=True)[:, :, None]
        first, second, third, fourth = ptx.unpack_int4(words, zeros, inputs.dtype)
        pairs = gl.join(gl.join(first, third), gl.join(second, fourth))
    twice = gl.join(pairs, pairs).reshape(words.shape[0], matrix.tile_rows, inputs.shape[1])
    values = ptx.as_halves(gl.convert_layout(twice, _run_layout(8, gl.num_warps()), assert_trivial=True), inputs.dtype)
    shape: gl.constexpr = [words.shape[0], matrix.tile_rows, matrix.batch_rows]
    products = mma_v2(as_operand(values, 0), inputs, gl.zeros(shape, gl.float32, layout))
    if matrix.has_group_scales:
        products *= gl.convert_layout(scales, gl.SliceLayout(2, layout), assert_trivial=True)[:, :, None]
    by_warp = products.reshape(words.shape[0] // gl.num_warps(), gl.num_warps(), matrix.tile_rows, matrix.batch_rows)
    total = gl.convert_layout(gl.sum(by_warp, 0), layout, assert_trivial=True)
    return total * (1 / ptx.int4_unit(inputs.dtype)) if held.kind == "int4" else total


@gluon.jit
def _load_words(ring: Ring, stage: gl.tensor, matrix: gl.constexpr) -> gl.tensor:
    """Load a tile as `[groups, rows, a group's words]`, with each group's words in the order of their columns."""
    blocks: gl.constexpr = matrix.tile_width // PACKED_COLUMNS
    rows: gl.constexpr = matrix.tile_rows
    run: gl.constexpr = matrix.format.bits // 4  # the words that hold eight columns, and the panels that hold 128
    groups: gl.constexpr = PACKED_COLUMNS // _group_columns(matrix)
    tiles = ring.memory._reinterpret(gl.int32, [ring.shape.stages, blocks, run * rows, 16], _IN_ORDER)
    words = tiles.index(stage).load(_run_layout(4, gl.num_warps()))
    words = words.reshape(blocks, run, rows, 4, 4 // run, run).permute(0, 2, 1, 4, 3, 5)
    words = words.reshape(blocks, rows, groups, 16 * run // groups).permute(2, 0, 1, 3)
    words = words.reshape(groups * blocks, rows, 16 * run // groups)
    return gl.convert_layout(words, _run_layout(run, gl.num_warps()), assert_trivial=True)


@gluon.jit
def _load_scales(ring: Ring, stage: gl.tensor, matrix: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Load a tile's `[groups, rows]` scales and zero points, as fp32, with the groups in `_load_words`'s order."""
    held: gl.constexpr = matrix.format
    blocks: gl.constexpr = matrix.tile_width // PACKED_COLUMNS
    rows: gl.constexpr = matrix.tile_rows
    groups: gl.constexpr = PACKED_COLUMNS // held.group
    layout: gl.constexpr = gl.BlockedLayout([1, 1, 1, 1], [1, 1, 8, 4], [gl.num_warps(), 1, 1, 1], [3, 2, 1, 0])
    shape: gl.constexpr = [blocks, groups * held.scale_entries, rows]
    stored = ring.scales_of(stage, _scale_dtype(held), shape, _IN_ORDER)
    entries = stored.load(gl.SliceLayout(3, layout)).to(gl.float32)
    entries = entries.reshape(blocks, groups, held.scale_entries, rows).permute(1, 0, 3, 2)
    if held.zero_points:
        scales, zeros = entries.reshape(groups * blocks, rows, 2).split()
    else:
        scales, zeros = entries.reshape(groups * blocks, rows), _SYMMETRIC_ZERO
    return scales, zeros


@gluon.constexpr_function
def _group_columns(matrix: Tiled) -> int:
    return matrix.format.group or PACKED_COLUMNS.value


@gluon.constexpr_function
def _scale_dtype(held: WeightFormat) -> gl.dtype:
    return gl.dtype(held.scale_dtype)


@gluon.constexpr_function
def _run_layout(run: int, warps: int) -> gl.BlockedLayout:
    """Return a layout in which threads lie as in an MMA, and each holds `run` adjacent elements of a row."""
    return gl.BlockedLayout([1, 1, run], [1, 8, 4], [warps, 1, 1], [2, 1, 0])
