"""Multiplies a tile of quantised weights, which it unpacks in registers. kernels/formats.py has their layout.

A warp takes 128 columns at a time, so it holds whole groups. Each group gets a product of its own, and the scales apply
to those products in fp32.

Unpacking is most of the kernel's instructions, so a code's bits are only moved into a 16-bit value, which is exact but
off by a power of two. An INT4 code becomes a subnormal, which the tensor cores take at full speed. The corrections cost
nothing for each weight: the inputs are scaled up, and a zero point subtracts a multiple of its group's inputs' sum.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from kogtune.kernels.formats import SYMMETRIC_ZERO, WeightFormat
from kogtune.kernels.hopper import ptx
from kogtune.kernels.hopper.layouts import PACKED_COLUMNS, TURN_COLUMNS, as_operand, mma_layout
from kogtune.kernels.hopper.ring import Ring
from kogtune.kernels.releases import reinterpret
from kogtune.kernels.unpack import fp4_pair, scale_values

_SYMMETRIC_ZERO = gl.constexpr(SYMMETRIC_ZERO)
_IN_ORDER = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))


@gluon.jit
def as_right(inputs: gl.tensor, matrix: gl.constexpr) -> gl.tuple:
    """Turn a tile width of inputs into the MMAs' right operands, `[groups, a group's columns, batch rows]`.

    For INT4, also return their products with codes of one.
    """
    warps: gl.constexpr = gl.num_warps()
    group: gl.constexpr = _group_columns(matrix.format)
    groups: gl.constexpr = matrix.tile_width // group
    rounds: gl.constexpr = matrix.tile_width // (warps * PACKED_COLUMNS)
    gain = gl.to_tensor(_input_gain(inputs.dtype))
    if matrix.format.kind == "int4" and inputs.dtype == gl.bfloat16:  # every other pair is left in the high nibbles
        column = gl.arange(0, matrix.tile_width, gl.SliceLayout(0, inputs.type.layout))[None, :]
        gain = gl.where(column & 2 == 0, gain, gain / 16)
    inputs *= gain.to(inputs.dtype)
    turns = inputs.reshape(inputs.shape[0], rounds, PACKED_COLUMNS // group, group // TURN_COLUMNS, warps, TURN_COLUMNS)
    right = as_operand(turns.permute(2, 1, 4, 3, 5, 0).reshape(groups, group, inputs.shape[0]), 1)
    if matrix.format.kind == "int4":
        shape: gl.constexpr = [groups, matrix.tile_rows, group // 8]
        ones = _as_left(gl.full(shape, 0x11111111, gl.int32, _run_layout(1, warps)), matrix, right.dtype)
        return right, mma_v2(ones, right, _zero_products(matrix))
    else:
        return right, _zero_products(matrix)


@gluon.jit
def product(ring: Ring, stage: gl.tensor, matrix: gl.constexpr, inputs: gl.tuple) -> gl.tensor:
    """Return each warp's `[warps, rows, batch rows]` product of a stage's tile and `as_right` inputs."""
    warps: gl.constexpr = gl.num_warps()
    right, offsets = inputs
    left = _as_left(_load_words(ring, stage, matrix), matrix, right.dtype)
    zeros = _SYMMETRIC_ZERO
    if matrix.has_group_scales:
        scales, zeros = _load_scales(ring, stage, matrix)
    if matrix.format.kind == "int4":
        offsets *= -1.0 * zeros
    products = mma_v2(left, right, offsets)
    if matrix.format.scale_dtype == "e8m0":
        products *= scales  # exactly, so it doesn't matter which are fused with the sum
    elif matrix.has_group_scales:
        # In a sum of products the compiler picks which to fuse, and may pick differently for two batch rows.
        products = ptx.rounded_product(products, scales)
    total = gl.sum(products.reshape(products.shape[0] // warps, warps, matrix.tile_rows, matrix.batch_rows), 0)
    return gl.convert_layout(total, mma_layout(warps), assert_trivial=True) * _product_gain(matrix.format, right.dtype)


@gluon.jit
def _as_left(words: gl.tensor, matrix: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """Unpack `_load_words` into the MMAs' left operands, `[groups, rows, a group's columns]`."""
    if matrix.format.kind == "fp8":
        first, second = ptx.unpack_fp8(words, dtype)
        pairs = gl.join(first, second)
    elif matrix.format.kind == "mxfp4":
        third, fourth = ptx.unpack_high_bytes(words)
        even = gl.join(fp4_pair(words & 0x000F000F, 0, dtype), fp4_pair(third, 0, dtype))
        pairs = gl.join(even, gl.join(fp4_pair(words & 0x00F000F0, 4, dtype), fp4_pair(fourth, 4, dtype)))
    elif dtype == gl.float16:  # inputs divided by 16 to match high nibbles could become subnormal
        both = gl.join(words, words >> 8)
        pairs = gl.join(both, both >> 4) & 0x000F000F
    else:
        third, fourth = ptx.unpack_high_bytes(words)
        pairs = gl.join(gl.join(words & 0x000F000F, third), gl.join(words & 0x00F000F0, fourth))
    twice = gl.join(pairs, pairs).reshape(words.shape[0], matrix.tile_rows, _group_columns(matrix.format))
    twice = gl.convert_layout(twice, _run_layout(8, gl.num_warps()), assert_trivial=True)
    return as_operand(ptx.as_halves(twice, dtype), 0)


@gluon.jit
def _zero_products(matrix: gl.constexpr) -> gl.tensor:
    shape: gl.constexpr = [matrix.tile_width // _group_columns(matrix.format), matrix.tile_rows, matrix.batch_rows]
    return gl.zeros(shape, gl.float32, mma_layout(gl.num_warps()))


@gluon.jit
def _load_words(ring: Ring, stage: gl.tensor, matrix: gl.constexpr) -> gl.tensor:
    """Load a tile as `[groups, rows, a group's words]`, with each group's words in the order of their columns."""
    blocks: gl.constexpr = matrix.tile_width // PACKED_COLUMNS
    rows: gl.constexpr = matrix.tile_rows
    run: gl.constexpr = matrix.format.bits // 4  # the words that hold eight columns, and the panels that hold 128
    groups: gl.constexpr = PACKED_COLUMNS // _group_columns(matrix.format)
    views: gl.constexpr = ring.shape.stage_bytes // (4 * blocks * run * rows * 16)  # two, for `Tiled.halved`
    tiles = reinterpret(ring.memory, gl.int32, [ring.shape.stages * views, blocks, run * rows, 16], _IN_ORDER)
    words = tiles.index(stage * views).load(_run_layout(4, gl.num_warps()))
    words = words.reshape(blocks, run, rows, 4, 4 // run, run).permute(0, 2, 1, 4, 3, 5)
    words = words.reshape(blocks, rows, groups, 16 * run // groups).permute(2, 0, 1, 3)
    words = words.reshape(groups * blocks, rows, 16 * run // groups)
    return gl.convert_layout(words, _run_layout(run, gl.num_warps()), assert_trivial=True)


@gluon.jit
def _load_scales(ring: Ring, stage: gl.tensor, matrix: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Load a tile's `[groups, rows, 1]` scales and zero points in fp32, with the groups in `_load_words`'s order."""
    held: gl.constexpr = matrix.format
    blocks: gl.constexpr = matrix.tile_width // PACKED_COLUMNS
    rows: gl.constexpr = matrix.tile_rows
    groups: gl.constexpr = PACKED_COLUMNS // held.group
    layout: gl.constexpr = gl.BlockedLayout([1, 1, 1, 1], [1, 1, 8, 4], [gl.num_warps(), 1, 1, 1], [3, 2, 1, 0])
    shape: gl.constexpr = [blocks, groups * held.scale_entries, rows]
    stored = ring.scales_of(stage, _scale_dtype(held), shape, _IN_ORDER)
    entries = scale_values(stored.load(gl.SliceLayout(3, layout)), gl.float32).to(gl.float32)
    entries = entries.reshape(blocks, groups, held.scale_entries, rows).permute(1, 0, 3, 2)
    if held.zero_points:
        scales, zeros = entries.reshape(groups * blocks, rows, 2).split()
        return _for_products(scales), _for_products(zeros)
    else:
        return _for_products(entries.reshape(groups * blocks, rows)), _SYMMETRIC_ZERO


@gluon.jit
def _for_products(values: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(2, mma_layout(gl.num_warps())), assert_trivial=True)[:, :, None]


@gluon.constexpr_function
def _input_gain(dtype: gl.dtype) -> float:
    """Return the inputs' factor. Without it, products with bfloat16's smallest values would underflow fp32."""
    return 2.0**56 if dtype == gl.bfloat16 else 1.0


@gluon.constexpr_function
def _product_gain(held: WeightFormat, dtype: gl.dtype) -> float:
    """Return the factor that undoes `_input_gain`, and the power of two by which unpacked codes are too small."""
    exponents = {"fp8": (120, 0), "int4": (133, 24), "mxfp4": (126, 14)}  # in bfloat16 and in float16
    return 2.0 ** exponents[held.kind][dtype == gl.float16] / _input_gain(dtype)


@gluon.constexpr_function
def _group_columns(held: WeightFormat) -> int:
    return held.group or PACKED_COLUMNS.value


@gluon.constexpr_function
def _scale_dtype(held: WeightFormat) -> gl.dtype:
    return gl.uint8 if held.scale_dtype == "e8m0" else gl.dtype(held.scale_dtype)


@gluon.constexpr_function
def _run_layout(run: int, warps: int) -> gl.BlockedLayout:
    """Return a layout in which threads lie as in an MMA, and each holds `run` adjacent elements of a row."""
    return gl.BlockedLayout([1, 1, run], [1, 8, 4], [warps, 1, 1], [2, 1, 0])
