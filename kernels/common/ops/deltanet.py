"""Runs Gated DeltaNet's recurrence: the convolution, the gates, the delta rule and the gated norm.

A CTA takes one value head of one sequence at a time, and holds its matrix in registers while it goes through the
sequence's rows in order. Whole heads need no exchange for the norm. kernels/states.py has the format of the state.

The matrix is `[values, 4, 32]`, with the keys on the last two axes, so that a sum over them takes only three shuffles.
A row's inputs are `[parts, 1, 128]`, with a warp for each part.
"""

import triton
import triton.language as tl

from kogtune.kernels import states
from kogtune.kernels.common.attention.shares import first_task
from kogtune.kernels.common.cta import CTA, has_row, of_row, rows_after
from kogtune.kernels.common.ops.tile_group import publish_inputs
from kogtune.kernels.common.sync.words import TAG_MASK, to_values
from kogtune.kernels.compiler import record
from kogtune.kernels.plan import DELTA_WIDTH, row_words

_QUERY, _KEY, _VALUE, _GATE, _BETA, _DECAY = (tl.constexpr(part) for part in range(6))
_PARTS = tl.constexpr(8)
_KEY_RUN = tl.constexpr(32)
_LOGGED = tl.constexpr(states.LOGGED_UPDATES)
_KEY_NORM_EPS = tl.constexpr(states.KEY_NORM_EPS)


@record
class _Update:
    """What one token does to a head's matrix."""

    decay: tl.tensor
    key: tl.tensor
    delta: tl.tensor

    @triton.jit
    def applied_to(self, matrix: tl.tensor) -> tl.tensor:
        return tl.fma(self.delta, self.key, matrix * self.decay)


@record
class _Head:
    """One value head of one sequence, in one layer."""

    number: tl.tensor
    layer: tl.tensor  # among the DeltaNet layers
    place: tl.tensor  # with the pool seen as `[slots * layers, ...]`
    net: tl.constexpr

    @triton.jit
    def index(self) -> tl.tensor:
        """Return its index with the pool seen as `[slots * layers * value heads, ...]`."""
        return self.place * self.net.value_heads + self.number

    @triton.jit
    def matrix(self, cta: CTA) -> tuple[tl.tensor, tl.tensor]:
        """Return the matrix's addresses, and which of them are real."""
        net: tl.constexpr = self.net
        value, key = _matrix_grid(cta)
        first = cta.cache.states.matrices + self.index().to(tl.int64) * (net.value_dim * net.key_dim)
        return first + (value * net.key_dim + key), (value < net.value_dim) & (key < net.key_dim)

    @triton.jit
    def logged(self, cta: CTA, entry: tl.tensor, wanted: tl.tensor) -> _Update:
        """Load a logged update if it is `wanted`, and otherwise return one that changes nothing."""
        net: tl.constexpr = self.net
        value, key = _matrix_grid(cta)
        first = self._entry(cta, entry)
        return _Update(
            _load(first + net.key_dim + net.value_dim + value * 0, wanted, 1.0),
            _load(first + key, wanted & (key < net.key_dim), 0.0),
            _load(first + net.key_dim + value, wanted & (value < net.value_dim), 0.0),
        )

    @triton.jit
    def log(self, cta: CTA, entry: tl.tensor, update: _Update) -> None:
        net: tl.constexpr = self.net
        value, key = _matrix_grid(cta)
        first = self._entry(cta, entry)
        tl.store(first + net.key_dim + net.value_dim + value, update.decay, mask=value == 0)
        tl.store(first + key, update.key, mask=key < net.key_dim)
        tl.store(first + net.key_dim + value, update.delta, mask=value < net.value_dim)

    @triton.jit
    def channels(self, cta: CTA) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
        """Return the parts, the place of each of their values among the projection's outputs, and which are real."""
        net: tl.constexpr = self.net
        part, _, column = _parts_grid(cta)
        of_keys = part * net.key_width + self.number // net.group * net.key_dim
        of_values = 2 * net.key_width + (part - _VALUE) * net.value_width + self.number * net.value_dim
        real = (part <= _GATE) & (column < tl.where(part <= _KEY, net.key_dim, net.value_dim))
        return part, tl.multiple_of(tl.where(part <= _KEY, of_keys, of_values), [8, 8, 8]) + column, real

    @triton.jit
    def gate(self, part: tl.tensor) -> tl.tensor:
        """Return the place of beta's or the decay's input among the gates' outputs."""
        return (part - _BETA) * self.net.value_heads + self.number

    @triton.jit
    def ring(self, cta: CTA, position: tl.tensor) -> tl.tensor:
        """Return the address of the convolution's inputs at a position."""
        entry = self.place * self.net.ring_size + position % self.net.ring_size
        return cta.cache.states.inputs + entry.to(tl.int64) * self.net.channels

    @triton.jit
    def _entry(self, cta: CTA, entry: tl.tensor) -> tl.tensor:
        return cta.cache.states.updates + (self.index().to(tl.int64) * _LOGGED + entry) * self.net.update_size


@triton.jit
def run_delta_rule(cta: CTA, phase: tl.constexpr, layer: tl.tensor, tag: tl.tensor) -> None:
    """Deal the heads of all sequences to the CTAs round-robin. `layer` counts only the DeltaNet layers."""
    net: tl.constexpr = cta.plan.dims.deltanet
    following, first = cta.batch.continuing & cta.step.live, first_task(cta.index)
    for row in tl.range(cta.plan.batch_rows, disable_licm=True):
        if cta.is_live(row) & ~has_row(following, row):
            rows = 1 + rows_after(following, row) if cta.plan.batch_rows > 1 else 1
            place = of_row(cta.batch.rows.state, row) * len(net.layers) + layer
            for number in tl.range(first, net.value_heads, cta.plan.ctas, disable_licm=True):
                _run_head(cta, phase, _Head(number, layer, place, net), row, rows, tag)
            first = (first + -net.value_heads % cta.plan.ctas) % cta.plan.ctas
    cta.exchange.end_phase()


@triton.jit
def _run_head(
    cta: CTA, phase: tl.constexpr, head: _Head, first_row: tl.tensor, rows: tl.tensor, tag: tl.tensor
) -> None:
    """Take a sequence's rows through one head. An update is applied only when the next row needs it."""
    net: tl.constexpr = head.net
    position = cta.position(first_row)
    # These loads are in flight while the CTA waits for its inputs.
    taken = _load(cta.cache.states.positions + head.index(), position > 0, 0)
    update = head.logged(cta, 0, position > 0)
    window, taps = _load_convolution(cta, head, position)
    log_rate = tl.load(cta.model.deltanet.log_rates + head.layer * net.value_heads + head.number)
    rate_bias = tl.load(cta.model.deltanet.rate_biases + head.layer * net.value_heads + head.number)
    _, _, column = cta.layouts.grid(1, 1, DELTA_WIDTH, 4)
    norm_weight = tl.load(cta.model.deltanet.norm + head.layer * net.value_dim + column, column < net.value_dim, 0.0)
    addresses, real = head.matrix(cta)
    matrix = _load(addresses, real & (position > 0), 0.0)

    pending = tl.minimum(position - taken, _LOGGED)
    update = _unless(pending <= 0, update)
    for entry in tl.range(1, pending, disable_licm=True):
        matrix, update = update.applied_to(matrix), head.logged(cta, entry, entry < pending)

    seen = _start_read(cta, phase, head, first_row, position >= 0, tag)
    for ahead in tl.range(rows, disable_licm=True):
        row = first_row + ahead
        words = cta.exchange.finish_read(_inputs_of(cta, phase, head, row)[0], seen, tag, TAG_MASK)
        if cta.plan.batch_rows > 1:
            seen = _start_read(cta, phase, head, row + 1, ahead + 1 < rows, tag)
        mixed, window = _convolve(cta, head, position + ahead, to_values(words), window, taps)
        parts = cta.layouts.share_rows(_activate(cta, head, mixed, log_rate, rate_bias))
        matrix = update.applied_to(matrix)
        output, update = _recall(cta, matrix, parts)
        output = _gated_norm(cta, output, cta.layouts.shared_row(parts, _GATE, column), norm_weight)
        outputs, width = head.number * net.value_dim + column, column < net.value_dim
        publish_inputs(cta, phase.writes, tl.constexpr(net.value_width), row, outputs, output, width, tag)
        tl.debug_barrier()  # every thread has loaded what these stores replace
        head.log(cta, ahead, update)
        if ahead == 0:
            tl.store(head.matrix(cta)[0], matrix, mask=real)
            tl.store(cta.cache.states.positions + head.index(), position)


@triton.jit
def _load_convolution(cta: CTA, head: _Head, position: tl.tensor) -> tuple[tl.tuple, tl.tuple]:
    """Load the inputs before a position, and the weight of each tap. Both are in the order of their positions."""
    net: tl.constexpr = head.net
    part, channel, real = head.channels(cta)
    window, taps = (), ()
    for tap in tl.static_range(tl.constexpr(net.taps)):
        weights = cta.model.deltanet.convolution + (head.layer * net.taps + tap) * net.channels
        taps += (tl.load(weights + channel, mask=real & (part <= _VALUE), other=0.0),)  # type: ignore[assignment]
        if tap < net.taps - 1:
            earlier = position - (net.taps - 1 - tap)
            inputs = _load(head.ring(cta, earlier) + channel, real & (part <= _VALUE) & (earlier >= 0), 0.0)
            window += (inputs,)  # type: ignore[assignment]
    return window, taps


@triton.jit
def _convolve(
    cta: CTA, head: _Head, position: tl.tensor, inputs: tl.tensor, window: tl.tuple, taps: tl.tuple
) -> tuple[tl.tensor, tl.tuple]:
    """Return a row's inputs with the query, the key and the value convolved, and the window for the next row."""
    part, channel, real = head.channels(cta)
    window += (inputs.to(cta.cache.states.inputs.dtype.element_ty),)
    is_own = (part == _VALUE) | ((part <= _KEY) & (head.number % head.net.group == 0))
    tl.store(head.ring(cta, position) + channel, window[len(taps) - 1], mask=real & is_own)
    mixed, moved = taps[0] * window[0].to(tl.float32), ()
    for tap in tl.static_range(1, len(taps)):
        mixed = tl.fma(taps[tap], window[tap].to(tl.float32), mixed)
        moved += (window[tap],)  # type: ignore[assignment]
    return tl.where(part <= _VALUE, mixed, inputs), moved


@triton.jit
def _activate(cta: CTA, head: _Head, mixed: tl.tensor, log_rate: tl.tensor, rate_bias: tl.tensor) -> tl.tensor:
    """Return the parts as the delta rule takes them. Beta and the decay each fill their part."""
    part, _, column = _parts_grid(cta)
    active = mixed / (1.0 + tl.exp(-mixed))
    # One sum gives the query and the key their squared lengths, and spreads each gate's input over its part.
    is_gate = column == head.gate(part) & 3
    total = tl.sum(tl.where(part <= _KEY, active * active, tl.where(is_gate, mixed, 0.0)), 2, keep_dims=True)
    scale = tl.rsqrt(total + _KEY_NORM_EPS) * tl.where(part == _QUERY, head.net.key_dim**-0.5, 1.0)
    softplus = tl.maximum(total + rate_bias, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(total + rate_bias)))
    gate = tl.where(part == _BETA, 1.0 / (1.0 + tl.exp(-total)), tl.exp(-tl.exp(log_rate) * softplus))
    return tl.where(part <= _KEY, active * scale, tl.where(part <= _GATE, active, gate))


@triton.jit
def _recall(cta: CTA, matrix: tl.tensor, parts: tl.tensor) -> tuple[tl.tensor, _Update]:
    """Return a row's output and its update. The output is that of the updated matrix, worked out from this one."""
    value_index, key_index = _matrix_grid(cta)
    query, key = cta.layouts.shared_row(parts, _QUERY, key_index), cta.layouts.shared_row(parts, _KEY, key_index)
    value = cta.layouts.shared_row(parts, _VALUE, value_index)
    beta, decay = cta.layouts.shared_row(parts, _BETA, value_index), cta.layouts.shared_row(parts, _DECAY, value_index)
    delta = beta * (value - decay * _over_keys(matrix * key))
    return decay * _over_keys(matrix * query) + _over_keys(query * key) * delta, _Update(decay, key, delta)


@triton.jit
def _gated_norm(cta: CTA, output: tl.tensor, gate: tl.tensor, weight: tl.tensor) -> tl.tensor:
    output = cta.layouts.regrid(output.permute(2, 1, 0), DELTA_WIDTH, 4)
    squares = tl.sum(output * output, 2, keep_dims=True)
    return output * tl.rsqrt(squares / cta.plan.dims.deltanet.value_dim + cta.model.norm_eps) * weight * gate


@triton.jit
def _inputs_of(cta: CTA, phase: tl.constexpr, head: _Head, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the addresses of a row's inputs, and which to read. A gate comes with the rest of its four words."""
    net: tl.constexpr = head.net
    part, channel, real = head.channels(cta)
    _, _, column = _parts_grid(cta)
    projected = phase.reads + row * row_words(net.channels + net.value_width) + channel
    gates = cta.plan.buffers.delta_gates + row * row_words(2 * net.value_heads) + (head.gate(part) & -4) + column
    is_gate = (part > _GATE) & (part <= _DECAY) & (column < 4)
    return cta.exchange.routes.to_poll(tl.where(part <= _GATE, projected, gates)), real | is_gate


@triton.jit
def _start_read(
    cta: CTA, phase: tl.constexpr, head: _Head, row: tl.tensor, wanted: tl.tensor, tag: tl.tensor
) -> tl.tensor:
    addresses, real = _inputs_of(cta, phase, head, row)
    return cta.exchange.start_read(addresses, tag, real & wanted)


@triton.jit
def _unless(is_void: tl.tensor, update: _Update) -> _Update:
    decay, key = tl.where(is_void, 1.0, update.decay), tl.where(is_void, 0.0, update.key)
    return _Update(decay, key, tl.where(is_void, 0.0, update.delta))


@triton.jit
def _load(addresses: tl.tensor, mask: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """Load from a state, which another CTA may have written. The fences in `grid_argmax` order that."""
    return tl.load(addresses, mask=mask, other=other, cache_modifier=".cg")


@triton.jit
def _over_keys(products: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(products, 1, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _matrix_grid(cta: CTA) -> tuple[tl.tensor, tl.tensor]:
    value, run, column = cta.layouts.grid(DELTA_WIDTH, DELTA_WIDTH // _KEY_RUN, _KEY_RUN, 4)
    return value, run * _KEY_RUN + column


@triton.jit
def _parts_grid(cta: CTA) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return cta.layouts.grid(_PARTS, 1, DELTA_WIDTH, 4)
