"""Describes how a sequence's DeltaNet state is held. The pool has a *slot* for each state.

A state can't be cut back as a KV cache can, yet a step may check drafts that are then rejected, or be launched again.
So a step stores each head's matrix as it was *before* the step's rows, and logs each row's rank-one update beside it.
The next step applies just the updates of the positions before its own. The convolution's inputs are in a ring for the
same reason.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from kogtune.kernels.hardware import MMA_COLUMNS

LOGGED_UPDATES = MMA_COLUMNS  # a step's rows
SLOT_BITS = 8  # a slot's number takes this many in `Batch.state_slots`
KEY_NORM_EPS = 1e-6  # of the L2 norm of queries and keys
_DECAY_ROOM = 4  # keeps every update on a 16-byte boundary


class States(NamedTuple):
    """The state pool. Each field starts with the axes `[slots, DeltaNet layers]`.

    It is never cleared. A sequence at position 0 reads none of it.
    """

    matrices: Any  # fp32 [value heads, value_dim, key_dim]
    positions: Any  # int32 [value heads]: how many tokens each matrix has taken in
    updates: Any  # fp32 [value heads, LOGGED_UPDATES, update_size]: those of the positions from there on
    inputs: Any  # [ring_size, channels], in the model's dtype: the convolution's, at their position modulo the size


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet, a mixer that keeps a matrix for each value head in place of a KV cache."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the causal convolution over queries, keys and values
    layers: tuple[int, ...]  # ascending; the other layers have attention

    @property
    def group(self) -> int:
        """The number of value heads that share a key head."""
        return self.value_heads // self.key_heads

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The convolution's width: all the queries, then the keys, then the values."""
        return 2 * self.key_width + self.value_width

    @property
    def update_size(self) -> int:
        """The length of a logged update: its key, its delta, then its decay."""
        return self.key_dim + self.value_dim + _DECAY_ROOM

    @property
    def ring_size(self) -> int:
        return self.taps - 1 + LOGGED_UPDATES

    @property
    def parameters(self) -> int:
        """The number of weights outside the matrices, in all layers. They are held in fp32."""
        return len(self.layers) * (self.channels * self.taps + 2 * self.value_heads + self.value_dim)

    def shapes(self, slots: int) -> States:
        start = slots, len(self.layers)
        return States(
            matrices=(*start, self.value_heads, self.value_dim, self.key_dim),
            positions=(*start, self.value_heads),
            updates=(*start, self.value_heads, LOGGED_UPDATES, self.update_size),
            inputs=(*start, self.ring_size, self.channels),
        )

    def slot_bytes(self, value_bytes: int) -> int:
        head_words = self.value_dim * self.key_dim + 1 + LOGGED_UPDATES * self.update_size
        return len(self.layers) * (4 * self.value_heads * head_words + self.ring_size * self.channels * value_bytes)

    def read_bytes(self, value_bytes: int) -> int:
        """Count the bytes of its state that one token reads. It writes about as many."""
        return len(self.layers) * (4 * self.value_width * self.key_dim + (self.taps - 1) * self.channels * value_bytes)
