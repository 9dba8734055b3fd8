"""Runs Gated DeltaNet's recurrence: the convolution, the gates, the delta rule and the gated norm.

A CTA takes one value head of one sequence at a time, and holds its matrix in registers while it goes through the
sequence's rows in order. With whole heads, the norm needs no exchange. `layer` counts only the DeltaNet layers.
"""

import triton
import triton.language as tl

from kogtune.kernels import states
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.delta_heads import (
    BETA,
    DECAY,
    GATE,
    KEY,
    LOGGED,
    QUERY,
    VALUE,
    Head,
    HeadDeal,
    Update,
    load_state,
    matrix_grid,
    parts_grid,
)
from kogtune.kernels.common.ops.tile_group import publish_inputs
from kogtune.kernels.common.step_state import rows_after
from kogtune.kernels.common.sync.cta_index import first_task
from kogtune.kernels.common.sync.words import TAG_MASK, to_values
from kogtune.kernels.plan import DELTA_WIDTH, row_words

_KEY_NORM_EPS = tl.constexpr(states.KEY_NORM_EPS)


@triton.jit
def run_delta_rule(cta: CTA, phase: tl.constexpr, layer: tl.tensor, tag: tl.tensor) -> None:
    deal = _deal(cta)
    for task in tl.range(first_task(cta.index), deal.count(), cta.plan.ctas, disable_licm=True):
        if cta.plan.batch_rows * cta.plan.dims.deltanet.value_heads > cta.plan.ctas:
            prefetch_head(cta, layer, task + cta.plan.ctas)
        _run_head(cta, phase, deal.head(layer, task), tag)
    cta.exchange.end_phase()


@triton.jit
def prefetch_head(cta: CTA, layer: tl.tensor, task: tl.tensor) -> None:
    """Start bringing a task's state into L2, if the step has such a task."""
    if cta.exchange.routes.shape.machine.is_nvidia and task < _deal(cta).count():
        _deal(cta).head(layer, task).prefetch(cta)


@triton.jit
def _deal(cta: CTA) -> HeadDeal:
    return HeadDeal(cta.step.live & ~cta.batch.continuing, cta.batch.state_slots, cta.plan)


@triton.jit
def _run_head(cta: CTA, phase: tl.constexpr, head: Head, tag: tl.tensor) -> None:
    """Take a sequence's rows through one head. An update is applied only when the next row needs it."""
    net: tl.constexpr = head.net
    position = cta.position(head.row)
    rows = 1 + rows_after(cta.batch.continuing & cta.step.live, head.row) if cta.plan.batch_rows > 1 else 1
    # These loads are in flight while the CTA waits for its inputs.
    taken, update = load_state(cta.cache.states.positions + head.index(), position > 0), head.logged(cta, 0)
    window, taps = _load_convolution(cta, head, position)
    log_rate = tl.load(cta.model.deltanet.log_rates + head.layer * net.value_heads + head.number)
    rate_bias = tl.load(cta.model.deltanet.rate_biases + head.layer * net.value_heads + head.number)
    _, _, column = cta.layouts.grid(1, 1, DELTA_WIDTH, 4)
    norm_weight = tl.load(cta.model.deltanet.norm + head.layer * net.value_dim + column, column < net.value_dim, 0.0)
    seen = _start_read(cta, phase, head, head.row, position >= 0, tag)
    matrix = cta.tiles.take_state(cta) if cta.plan.streams_state else load_state(*head.matrix(cta))  # type: ignore[attr-defined]
    matrix, pending = tl.where(position > 0, matrix, 0.0), tl.minimum(position - taken, LOGGED)
    update = update.only_if(pending > 0)
    for entry in tl.range(1, pending, disable_licm=True):
        matrix, update = update.applied_to(matrix), head.logged(cta, entry)

    for ahead in tl.range(rows, disable_licm=True):
        row = head.row + ahead
        words = cta.exchange.finish_read(_inputs_of(cta, phase, head, row)[0], seen, tag, TAG_MASK)
        if cta.plan.batch_rows > 1:
            seen = _start_read(cta, phase, head, row + 1, ahead + 1 < rows, tag)
        mixed, window = _convolve(cta, head, position + ahead, to_values(words), window, taps)
        parts = cta.layouts.share_rows(_activate(cta, head, mixed, log_rate, rate_bias))
        matrix = update.applied_to(matrix)
        output, update = _recall(cta, matrix, parts)
        output = _gated_norm(cta, output, cta.layouts.shared_row(parts, GATE, column), norm_weight)
        outputs, is_real = head.number * net.value_dim + column, column < net.value_dim
        publish_inputs(cta, phase.writes, tl.constexpr(net.value_width), row, outputs, output, is_real, tag)
        tl.debug_barrier()  # every thread has loaded what these stores replace
        head.log(cta, ahead, update)
        if ahead == 0:
            addresses, real = head.matrix(cta)
            tl.store(addresses, matrix, mask=real)
            tl.store(cta.cache.states.positions + head.index(), position)


@triton.jit
def _load_convolution(cta: CTA, head: Head, position: tl.tensor) -> tuple[tl.tuple, tl.tuple]:
    """Load the inputs before a position, and the weight of each tap. Both are in the order of their positions."""
    net: tl.constexpr = head.net
    part, channel, real = head.channels(cta)
    window, taps = (), ()
    for tap in tl.static_range(tl.constexpr(net.taps)):
        weights = tl.load(head.taps(cta, tap) + channel, mask=real & (part <= VALUE), other=0.0)
        taps += (weights,)  # type: ignore[assignment]
        if tap < net.taps - 1:
            earlier = position - (net.taps - 1 - tap)
            inputs = load_state(head.ring(cta, earlier) + channel, real & (part <= VALUE) & (earlier >= 0))
            window += (inputs,)  # type: ignore[assignment]
    return window, taps


@triton.jit
def _convolve(
    cta: CTA, head: Head, position: tl.tensor, inputs: tl.tensor, window: tl.tuple, taps: tl.tuple
) -> tuple[tl.tensor, tl.tuple]:
    """Return a row's inputs with the query, the key and the value convolved, and the window for the next row."""
    part, channel, real = head.channels(cta)
    window += (inputs.to(cta.cache.states.inputs.dtype.element_ty),)
    is_own = (part == VALUE) | ((part <= KEY) & (head.number % head.net.group == 0))
    tl.store(head.ring(cta, position) + channel, window[len(taps) - 1], mask=real & is_own)
    mixed, moved = taps[0] * window[0].to(tl.float32), ()
    for tap in tl.static_range(1, len(taps)):
        mixed = tl.fma(taps[tap], window[tap].to(tl.float32), mixed)
        moved += (window[tap],)  # type: ignore[assignment]
    return tl.where(part <= VALUE, mixed, inputs), moved


@triton.jit
def _activate(cta: CTA, head: Head, mixed: tl.tensor, log_rate: tl.tensor, rate_bias: tl.tensor) -> tl.tensor:
    """Return the parts as the delta rule takes them. Beta and the decay each fill their part."""
    part, _, column = parts_grid(cta)
    active = mixed / (1.0 + tl.exp(-mixed))
    # One sum gives the query and the key their squared lengths, and spreads each gate's input over its part.
    is_gate = column == head.gate(part) & 3
    total = tl.sum(tl.where(part <= KEY, active * active, tl.where(is_gate, mixed, 0.0)), 2, keep_dims=True)
    scale = tl.rsqrt(total + _KEY_NORM_EPS) * tl.where(part == QUERY, head.net.key_dim**-0.5, 1.0)
    softplus = tl.maximum(total + rate_bias, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(total + rate_bias)))
    gate = tl.where(part == BETA, 1.0 / (1.0 + tl.exp(-total)), tl.exp(-tl.exp(log_rate) * softplus))
    return tl.where(part <= KEY, active * scale, tl.where(part <= GATE, active, gate))


@triton.jit
def _recall(cta: CTA, matrix: tl.tensor, parts: tl.tensor) -> tuple[tl.tensor, Update]:
    """Return a row's output and its update. The output is that of the updated matrix, worked out from this one."""
    value_index, key_index = matrix_grid(cta)
    query, key = cta.layouts.shared_row(parts, QUERY, key_index), cta.layouts.shared_row(parts, KEY, key_index)
    value = cta.layouts.shared_row(parts, VALUE, value_index)
    beta, decay = cta.layouts.shared_row(parts, BETA, value_index), cta.layouts.shared_row(parts, DECAY, value_index)
    delta = beta * (value - decay * _over_keys(matrix * key))
    return decay * _over_keys(matrix * query) + _over_keys(query * key) * delta, Update(decay, key, delta)


@triton.jit
def _gated_norm(cta: CTA, output: tl.tensor, gate: tl.tensor, weight: tl.tensor) -> tl.tensor:
    output = cta.layouts.regrid(output.permute(2, 1, 0), DELTA_WIDTH, 4)
    squares = tl.sum(output * output, 2, keep_dims=True)
    return output * tl.rsqrt(squares / cta.plan.dims.deltanet.value_dim + cta.model.norm_eps) * weight * gate


@triton.jit
def _inputs_of(cta: CTA, phase: tl.constexpr, head: Head, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the addresses of a row's inputs, and which to read. A gate comes with the rest of its four words."""
    net: tl.constexpr = head.net
    part, channel, real = head.channels(cta)
    _, _, column = parts_grid(cta)
    projected = phase.reads + row * row_words(net.channels + net.value_width) + channel
    gates = cta.plan.buffers.delta_gates + row * row_words(2 * net.value_heads) + (head.gate(part) & -4) + column
    is_gate = (part > GATE) & (part <= DECAY) & (column < 4)
    return cta.exchange.routes.to_poll(tl.where(part <= GATE, projected, gates)), real | is_gate


@triton.jit
def _start_read(
    cta: CTA, phase: tl.constexpr, head: Head, row: tl.tensor, wanted: tl.tensor, tag: tl.tensor
) -> tl.tensor:
    addresses, real = _inputs_of(cta, phase, head, row)
    return cta.exchange.start_read(addresses, tag, real & wanted)


@triton.jit
def _over_keys(products: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(products, 1, keep_dims=True), 2, keep_dims=True)
