"""Runs Gated DeltaNet's recurrence over a run of tokens in plain torch, in fp32. kernels/states.py has the state.

Positions and the state's slot are tensors on the device, so a CUDA graph of this code serves any sequence.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from kogtune.kernels.common.arguments import DeltaWeights
from kogtune.kernels.states import KEY_NORM_EPS, LOGGED_UPDATES, DeltaNet, States

_CHUNK = 64

# It takes queries, keys, values, log decays and betas as `[tokens, heads, ...]`, and the heads' matrices, which it
# updates. It returns the outputs.
DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor, held: Tensor
) -> Tensor:
    """Apply the gated delta rule a chunk at a time.

    A token's delta depends on those before it in its chunk, so a chunk's deltas solve a triangular system. The rest is
    matrix products.
    """
    queries, keys = (it.repeat_interleave(values.shape[1] // it.shape[1], 1) for it in (queries, keys))
    by_head = (it.transpose(0, 1) for it in (queries, keys, values, log_decays[..., None], betas[..., None]))
    outputs = []
    for query, key, value, log_decay, beta in zip(*(torch.split(it, _CHUNK, 1) for it in by_head), strict=True):
        so_far = log_decay.cumsum(1)
        from_start, between = so_far.exp(), (so_far - so_far.mT).tril().exp().tril()
        errors, system = beta * (value - from_start * (key @ held.mT)), beta * between * (key @ key.mT)
        deltas = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
        outputs.append(from_start * (query @ held.mT) + (between * (query @ key.mT)) @ deltas)
        held.mul_(from_start[:, -1:]).baddbmm_(deltas.mT, key * between[:, -1:].mT)
    return torch.cat(outputs, 1).transpose(0, 1)


class Recurrence:
    """Takes a run of tokens through one sequence's state, a layer at a time. The state must be `settle`d."""

    def __init__(self, net: DeltaNet, states: States, span: Tensor, tokens: int, rule: DeltaRule = delta_rule) -> None:
        """`span` holds the first position, the end of the real tokens and the slot. Any later tokens are padding."""
        self._net, self._states, self._rule = net, states, rule
        start, self._end, self._slot = span.long()[:, None]
        back = torch.arange(1 - net.taps, 0, device=span.device)
        self._has_state, self._has_input = start > 0, (start + back >= 0)[:, None]
        self._is_real = (start + torch.arange(tokens, device=span.device) < self._end)[:, None]
        self._before, self._after = (start + back) % net.ring_size, (self._end + back) % net.ring_size
        self._last_inputs = self._end - start + back + net.taps - 1

    def __call__(self, qkvz: Tensor, gates: Tensor, weights: DeltaWeights, layer: int, eps: float) -> Tensor:
        """Return `[tokens, value width]` outputs. `layer` counts only the DeltaNet layers."""
        net, states, tokens = self._net, self._states, len(qkvz)
        inputs, z = torch.split(qkvz, [net.channels, net.value_width], 1)
        mixed = functional.silu(self._convolve(inputs, weights.convolution[layer], layer), inplace=True)
        queries_and_keys = mixed[:, : 2 * net.key_width].view(tokens, -1, net.key_dim)
        normed = functional.rms_norm(queries_and_keys, [net.key_dim], eps=KEY_NORM_EPS / net.key_dim)
        queries, keys = normed[:, : net.key_heads] / net.key_dim, normed[:, net.key_heads :] / net.key_dim**0.5
        values = mixed[:, 2 * net.key_width :].view(tokens, -1, net.value_dim)
        b, a = gates.float().chunk(2, 1)
        log_decays = -weights.log_rates[layer].exp() * functional.softplus(a + weights.rate_biases[layer])
        # Padding neither decays the matrices nor adds to them.
        log_decays, betas = (torch.where(self._is_real, it, 0) for it in (log_decays, b.sigmoid()))

        held = torch.where(self._has_state, states.matrices[self._slot, layer], 0)
        outputs = self._rule(queries, keys, values, log_decays, betas, held[0])
        states.matrices[self._slot, layer], states.positions[self._slot, layer] = held, self._end.int()
        outputs = functional.rms_norm(outputs, [net.value_dim], weights.norm[layer], eps)
        return (outputs.flatten(1) * functional.silu(z.float())).to(qkvz.dtype)

    def _convolve(self, inputs: Tensor, taps: Tensor, layer: int) -> Tensor:
        ring = self._states.inputs[:, layer]
        window = torch.cat((torch.where(self._has_input, ring[self._slot, self._before], 0), inputs))
        ring[self._slot, self._after] = window[self._last_inputs]
        mixed = window[: len(inputs)] * taps[0]
        for tap in range(1, len(taps)):
            mixed.addcmul_(window[tap : tap + len(inputs)], taps[tap])
        return mixed


def settle(net: DeltaNet, states: States, slot: int, position: int) -> None:
    """Apply the updates that a monokernel has logged for the tokens before `position`."""
    taken, matrices = states.positions[slot], states.matrices[slot].flatten(0, 1)
    is_pending = taken[..., None] + torch.arange(LOGGED_UPDATES, device=taken.device) < position
    updates = torch.where(is_pending[..., None], states.updates[slot], 0).flatten(0, 1)
    keys, deltas, rest = torch.tensor_split(updates, [net.key_dim, net.key_dim + net.value_dim], 2)
    decays = torch.where(is_pending.flatten(0, 1), rest[..., 0], 1)
    from_each = functional.pad(decays.flip(1).cumprod(1).flip(1), (0, 1), value=1)[..., None]
    matrices.mul_(from_each[:, :1]).baddbmm_(deltas.mT, keys * from_each[:, 1:])
    taken.fill_(position)
