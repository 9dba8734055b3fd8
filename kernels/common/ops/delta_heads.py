"""Deals DeltaNet's heads to the CTAs, and finds each one's state. kernels/states.py has the format of that.

A head's matrix is held as `[values, 4, 32]`, with the keys on the last two axes, so that a sum over them takes only
three shuffles. A row's inputs are `[parts, 1, 128]`, with a warp for each part.
"""

import triton
import triton.language as tl

from kogtune.kernels import states, vendor
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.step_state import first_row, has_row
from kogtune.kernels.compiler import record
from kogtune.kernels.plan import DELTA_WIDTH

QUERY, KEY, VALUE, GATE, BETA, DECAY = (tl.constexpr(part) for part in range(6))
KEY_RUN = tl.constexpr(32)
LOGGED = tl.constexpr(states.LOGGED_UPDATES)
_PARTS = tl.constexpr(8)
_SLOT_BITS = tl.constexpr(states.SLOT_BITS)
_SECTOR_WORDS = tl.constexpr(8)


@record
class Update:
    """What one token does to a head's matrix."""

    decay: tl.tensor
    key: tl.tensor
    delta: tl.tensor

    @triton.jit
    def applied_to(self, matrix: tl.tensor) -> tl.tensor:
        return tl.fma(self.delta, self.key, matrix * self.decay)

    @triton.jit
    def only_if(self, counts: tl.tensor) -> "Update":
        """Return this update, or else one that changes nothing."""
        decay, key = tl.where(counts, self.decay, 1.0), tl.where(counts, self.key, 0.0)
        return Update(decay, key, tl.where(counts, self.delta, 0.0))


@record
class Head:
    """One value head of one sequence, in one layer."""

    row: tl.tensor  # its sequence's first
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
        value, key = matrix_grid(cta)
        return self._matrix_start(cta) + (value * net.key_dim + key), (value < net.value_dim) & (key < net.key_dim)

    @triton.jit
    def logged(self, cta: CTA, entry: tl.tensor) -> Update:
        net: tl.constexpr = self.net
        value, key = matrix_grid(cta)
        first = self._entry(cta, entry)
        return Update(
            load_state(first + net.key_dim + net.value_dim + value * 0, value >= 0),
            load_state(first + key, key < net.key_dim),
            load_state(first + net.key_dim + value, value < net.value_dim),
        )

    @triton.jit
    def log(self, cta: CTA, entry: tl.tensor, update: Update) -> None:
        net: tl.constexpr = self.net
        value, key = matrix_grid(cta)
        first = self._entry(cta, entry)
        tl.store(first + net.key_dim + net.value_dim + value, update.decay, mask=value == 0)
        tl.store(first + key, update.key, mask=key < net.key_dim)
        tl.store(first + net.key_dim + value, update.delta, mask=value < net.value_dim)

    @triton.jit
    def channels(self, cta: CTA) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
        """Return the parts, the place of each of their values among the projection's outputs, and which are real."""
        net: tl.constexpr = self.net
        part, _, column = parts_grid(cta)
        of_keys = part * net.key_width + self.number // net.group * net.key_dim
        of_values = 2 * net.key_width + (part - VALUE) * net.value_width + self.number * net.value_dim
        real = (part <= GATE) & (column < tl.where(part <= KEY, net.key_dim, net.value_dim))
        return part, tl.multiple_of(tl.where(part <= KEY, of_keys, of_values), [8, 8, 8]) + column, real

    @triton.jit
    def gate(self, part: tl.tensor) -> tl.tensor:
        """Return the place of beta's or the decay's input among the gates' outputs."""
        return (part - BETA) * self.net.value_heads + self.number

    @triton.jit
    def ring(self, cta: CTA, position: tl.tensor) -> tl.tensor:
        """Return the address of the convolution's inputs at a position."""
        entry = self.place * self.net.ring_size + position % self.net.ring_size
        return cta.cache.states.inputs + entry.to(tl.int64) * self.net.channels

    @triton.jit
    def taps(self, cta: CTA, tap: tl.constexpr) -> tl.tensor:
        """Return the address of one tap's weights."""
        return cta.model.deltanet.convolution + (self.layer * self.net.taps + tap) * self.net.channels

    @triton.jit
    def prefetch(self, cta: CTA) -> None:
        """Start bringing into L2 what the head reads with plain loads."""
        net: tl.constexpr = self.net
        machine: tl.constexpr = cta.exchange.routes.shape.machine
        part, channel, real = self.channels(cta)
        wanted = real & (part <= VALUE) & (parts_grid(cta)[2] % 4 == 0)
        for tap in tl.static_range(tl.constexpr(net.taps)):
            vendor.prefetch(machine, self.taps(cta, tap) + channel, wanted)
            if tap > 0:
                vendor.prefetch(machine, self.ring(cta, tl.maximum(cta.position(self.row) - tap, 0)) + channel, wanted)
        run, _, sector = cta.layouts.grid(DELTA_WIDTH * DELTA_WIDTH // _SECTOR_WORDS // 32, 1, 32, 1)
        word = (32 * run + sector) * _SECTOR_WORDS
        vendor.prefetch(machine, cta.cache.states.positions + self.index() + word, word == 0)
        vendor.prefetch(machine, self._entry(cta, 0) + word, word < net.update_size)
        if not cta.plan.streams_state:
            vendor.prefetch(machine, self._matrix_start(cta) + word, word < net.value_dim * net.key_dim)

    @triton.jit
    def _matrix_start(self, cta: CTA) -> tl.tensor:
        return cta.cache.states.matrices + self.index().to(tl.int64) * (self.net.value_dim * self.net.key_dim)

    @triton.jit
    def _entry(self, cta: CTA, entry: tl.tensor) -> tl.tensor:
        return cta.cache.states.updates + (self.index().to(tl.int64) * LOGGED + entry) * self.net.update_size


@record
class HeadDeal:
    """A step's heads, numbered by sequence and then by head. They go to the CTAs round-robin, from `first_task` on."""

    firsts: tl.tensor  # a mask of each live sequence's first row
    slots: tl.tensor  # as `Batch.state_slots`
    plan: tl.constexpr

    @triton.jit
    def count(self) -> tl.tensor:
        sequences = 0
        for row in tl.static_range(tl.constexpr(self.plan.batch_rows)):
            sequences += has_row(self.firsts, row).to(tl.int32)
        return sequences * self.plan.dims.deltanet.value_heads

    @triton.jit
    def head(self, layer: tl.tensor, task: tl.tensor) -> Head:
        net: tl.constexpr = self.plan.dims.deltanet
        firsts = self.firsts
        for earlier in tl.static_range(tl.constexpr(self.plan.batch_rows - 1)):
            firsts = tl.where(earlier < task // net.value_heads, firsts & (firsts - 1), firsts)
        row = first_row(firsts) if self.plan.batch_rows > 1 else tl.cast(0, tl.int32)
        slot = (self.slots >> _SLOT_BITS * row).to(tl.int32) & (1 << _SLOT_BITS) - 1
        return Head(row, task % net.value_heads, layer, slot * len(net.layers) + layer, net)


@triton.jit
def load_state(addresses: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load from a state, which another CTA may have written. The fences in `grid_argmax` order that."""
    return tl.load(addresses, mask=mask, other=0, cache_modifier=".cg")


@triton.jit
def matrix_grid(cta: CTA) -> tuple[tl.tensor, tl.tensor]:
    value, run, column = cta.layouts.grid(DELTA_WIDTH, DELTA_WIDTH // KEY_RUN, KEY_RUN, 4)
    return value, run * KEY_RUN + column


@triton.jit
def parts_grid(cta: CTA) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return cta.layouts.grid(_PARTS, 1, DELTA_WIDTH, 4)
