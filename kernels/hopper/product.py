"""Matrix-vector products: the producer's walk over the tiles, and the consumer's, which must match it.

A program takes its slots of a matrix in batches of 32, and each batch one tile width at a time. A warp
owns a row of each tile, and its thread `i` keeps the running sum for the batch's slot `i`. So results
are `[warps, 32]` tensors, one register to a thread, whatever the model's size.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from kogtune.kernels.compiler import record
from kogtune.kernels.hopper.exchange import to_values, to_words
from kogtune.kernels.hopper.program import Program
from kogtune.kernels.hopper.ring import Ring
from kogtune.kernels.plan import slot_count, slot_output, slot_row

BATCH = gl.constexpr(32)


@gluon.constexpr_function
def result_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1], [1, 32], [warps, 1], [1, 0])


@gluon.jit
def stream_matrix(
    ring: Ring,
    cursor: gl.tensor,
    live: gl.tensor,
    source: tma.tensor_descriptor,
    layer: gl.tensor,
    matrix: gl.constexpr,
    plan: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Producer: copy this program's tiles of one layer's matrix."""
    slots = slot_count(plan, matrix, gl.program_id(0))
    for first in range(0, slots, BATCH):
        for column in range(0, matrix.width, plan.tile_width):
            for slot in range(first, gl.minimum(first + BATCH, slots)):
                row = layer * matrix.rows + slot_row(plan, matrix, gl.program_id(0), slot)
                cursor, live = ring.fill(cursor, live, source, row, column)
    return cursor, live


@record
class Batch:
    """Up to 32 slots of one matrix. Its tensors are `[warps, 32]`."""

    size: gl.tensor
    outputs: gl.tensor
    rows: gl.tensor
    real: gl.tensor  # false past the batch's last slot or the matrix's last output
    published: gl.tensor  # readers take whole groups of four, so a ragged last group is filled with zeros
    matrix: gl.constexpr

    @gluon.jit
    def publish(self, program: Program, buffer: gl.constexpr, values: gl.tensor, tag: gl.tensor) -> None:
        words = to_words(gl.where(self.real, values, 0.0))
        program.exchange.publish(buffer + self.outputs, words, tag, self.published)


@gluon.jit
def my_slots(program: Program, matrix: gl.constexpr) -> gl.tensor:
    return slot_count(program.plan, matrix, gl.program_id(0))


@gluon.jit
def batch_at(program: Program, matrix: gl.constexpr, first: gl.tensor) -> Batch:
    layout: gl.constexpr = result_layout(gl.num_warps())
    warp = gl.arange(0, gl.num_warps(), gl.SliceLayout(1, layout))[:, None]
    slot = first + gl.arange(0, BATCH, gl.SliceLayout(0, layout))[None, :]
    outputs = slot_output(program.plan, matrix, gl.program_id(0), slot) + warp
    return Batch(
        size=gl.minimum(my_slots(program, matrix) - first, BATCH),
        outputs=outputs,
        rows=slot_row(program.plan, matrix, gl.program_id(0), slot) + warp,
        real=outputs < matrix.outputs,
        published=(outputs < (matrix.outputs + 3) // 4 * 4) & (slot % matrix.parts == 0),
        matrix=matrix,
    )


@record
class Operands:
    """Where a product finds everything but its weights."""

    inputs: gl.constexpr  # a buffer of the workspace
    gain: gl.base_value  # a pointer, read if the matrix is normed
    bias: gl.base_value  # a pointer, read if it is biased


@gluon.jit
def multiply(
    program: Program, cursor: gl.tensor, batch: Batch, operands: Operands, tag: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """Consumer: `weights @ rmsnorm(inputs) + bias` for a batch, and the ring's new cursor."""
    matrix: gl.constexpr = batch.matrix
    tile_width: gl.constexpr = program.plan.tile_width
    columns = gl.arange(0, tile_width, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
    if matrix.biased:
        bias = gl.load(operands.bias + batch.rows, mask=batch.real, other=0.0)
    sums = gl.zeros([gl.num_warps(), BATCH], gl.float32, result_layout(gl.num_warps()))
    squares = 0.0
    words = program.exchange.peek(operands.inputs + columns, tag, columns < matrix.width)
    for start in range(0, matrix.width, tile_width):
        chunk = start + columns
        if matrix.normed:
            gain = gl.load(operands.gain + chunk, mask=chunk < matrix.width, other=0.0)
        inputs = to_values(program.exchange.settle(operands.inputs + chunk, words, tag))
        if matrix.width > tile_width:  # the next chunk travels while this one is multiplied
            ahead = chunk + tile_width
            words = program.exchange.peek(operands.inputs + ahead, tag, ahead < matrix.width)
        if matrix.normed:
            squares += gl.sum(inputs * inputs, 0)
            inputs *= gain.to(gl.float32)
        sums, cursor = _accumulate_tiles(program.ring, cursor, batch.size, inputs, sums)
    if matrix.normed:
        sums *= gl.rsqrt(squares / matrix.width + program.model.norm_eps)
    if matrix.biased:
        sums += bias.to(gl.float32)
    return sums, cursor


@gluon.jit
def _accumulate_tiles(
    ring: Ring, cursor: gl.tensor, count: gl.tensor, inputs: gl.tensor, sums: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    warps: gl.constexpr = gl.num_warps()
    tile_layout: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [warps, 1], [1, 0])
    inputs = gl.convert_layout(inputs, gl.SliceLayout(0, tile_layout))[None, :]  # every warp holds them all
    thread = gl.arange(0, BATCH, gl.SliceLayout(0, result_layout(warps)))[None, :]
    for slot in range(count):
        products = ring.await_tile(cursor).load(tile_layout).to(gl.float32) * inputs
        # Summing across a thread's loads first gives it eight independent chains of additions.
        partial = gl.sum(products.reshape([warps, ring.shape.tile_width // 256, 256]), 1)
        cursor = ring.release(cursor)
        row_sums = gl.convert_layout(gl.sum(partial, 1), gl.SliceLayout(1, result_layout(warps)), assert_trivial=True)
        sums = gl.where(thread == slot, sums + row_sums[:, None], sums)
    return sums, cursor
