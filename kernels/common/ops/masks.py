"""Fetches the grammars' masks from the host, which computes each step's while the layers run.

A CTA's tokens are spread over the whole vocabulary, and scattered reads of host memory are slow. So a few CTAs copy the
masks to the device in long runs, and the rest wait for them. The host writes the next masks only once it has this
step's tokens, by when every CTA has read these. Steps alternate between two copies on the device, because the forced
tokens after a mask are read once its step has ended.
"""

import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.grid_reduce import grid_max_and_sum
from kogtune.kernels.common.ops.own_logits import Chunk, chunk_indices
from kogtune.kernels.common.step_state import has_row
from kogtune.kernels.drafts import FORCED_WORDS
from kogtune.kernels.sampling import mask_words

_WAITING, _LATE, _READY = (tl.constexpr(state) for state in range(3))


@triton.jit
def fetch_masks(cta: CTA, reductions: tl.tensor) -> tl.tensor:
    """Copy this step's masks to the device, and return whether they came in time. It takes one grid reduce."""
    masks, index = cta.batch.masks, chunk_indices(cta)
    machine: tl.constexpr = cta.exchange.routes.shape.machine
    words: tl.constexpr = mask_words(cta.plan.sharding.whole.vocab) + FORCED_WORDS
    size: tl.constexpr = 4 * cta.layouts.threads
    runs: tl.constexpr = (words + size - 1) // size
    is_late = tl.cast(0, tl.int64)
    for item in range(cta.index.in_lane, cta.plan.batch_rows * runs, cta.plan.ctas):
        row, word = item // runs, item % runs * size + index
        if has_row(masks.rows & cta.step.live, row) & (is_late == 0):
            is_late = (_await_host(cta) == _LATE).to(tl.int64)
            sent = vendor.read_outside(machine, masks.on_host + row * words + word, word < words)
            tl.store(_mask_of(cta, row) + word, sent, mask=word < words)  # every lane stores the same
    tl.debug_barrier()  # every thread's stores come before the fence
    cta.exchange.fence()
    is_any_late, _ = grid_max_and_sum(cta, is_late, is_late * 0, reductions)
    cta.exchange.fence()
    return is_any_late == 0


@triton.jit
def is_allowed(cta: CTA, row: tl.tensor, chunk: Chunk) -> tl.tensor:
    """Return which tokens a batch row's grammar allows. A row with no grammar allows all."""
    has_mask = chunk.real & has_row(cta.batch.masks.rows, row)
    words = tl.load(_mask_of(cta, row) + (chunk.ids >> 5), mask=has_mask, other=-1)
    return (words >> (chunk.ids & 31)) & 1 != 0


@triton.jit
def forced_tokens_of(cta: CTA, row: tl.tensor) -> tl.tensor:
    """Return the address of the tokens that a row's grammar forces. kernels/drafts.py has their format."""
    return _mask_of(cta, row) + mask_words(cta.plan.sharding.whole.vocab)


@triton.jit
def _mask_of(cta: CTA, row: tl.tensor) -> tl.tensor:
    words: tl.constexpr = mask_words(cta.plan.sharding.whole.vocab) + FORCED_WORDS
    return cta.batch.masks.on_device + (cta.step.number % 2 * cta.plan.batch_rows + row) * words


@triton.jit
def _await_host(cta: CTA) -> tl.tensor:
    """Wait until the host has written this step's masks, or is late. One thread looks, and tells the rest."""
    machine: tl.constexpr = cta.exchange.routes.shape.machine
    masks, index = cta.batch.masks, chunk_indices(cta)
    deadline = vendor.now_ns(machine) + masks.patience_ms.to(tl.int64) * 1_000_000
    state = tl.cast(_WAITING, tl.int32)
    while state == _WAITING:
        vendor.pause(machine, 0)
        is_ready = vendor.poll(machine, masks.steps_sent + index * 0, index == 0, 0, True) > cta.step.number
        seen = tl.where(is_ready, _READY, tl.where(vendor.now_ns(machine) > deadline, _LATE, _WAITING))
        state = tl.max(tl.where(index == 0, seen, 0), 0)
    return state
