"""Chooses each batch row's experts from the router's scores, and deals the chosen experts to teams of CTAs.

Every CTA of a team makes the choice for itself, so it takes no further exchange. An expert that several rows chose is
dealt once. Tensors are `[batch rows, 1, experts]`, with a warp for each row.
"""

import triton
import triton.language as tl

from kogtune.kernels import paging
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.step_state import CHOICE_BITS, Task
from kogtune.kernels.common.sync.cta_index import CTAIndex
from kogtune.kernels.common.sync.words import TAG_MASK, to_values
from kogtune.kernels.compiler import record
from kogtune.kernels.plan import padded_inputs, row_words

_ROWS = tl.constexpr(paging.MAX_BATCH)  # in a kernel of one row too, so that only one warp polls the scores
_TAKEN = tl.constexpr(-(2**31))  # below every key


@record
class Routing:
    """The experts that one layer's router chose for a step."""

    places: tl.tensor  # [1, 1, experts]: each one's number among those that any row chose, or -1
    choices: tl.tensor  # [1, 1, experts]: each one's `Task.choices`
    weights: tl.tensor

    @triton.jit
    def task(self, cta: CTA, place: tl.tensor) -> Task:
        _, _, expert = _grid(cta)
        choices = _total(tl.where(self.places == place, self.choices, 0))
        return Task(expert_at(self.places, expert, place), choices)

    @triton.jit
    def weights_of(self, cta: CTA, place: tl.tensor) -> tl.tensor:
        """Return each row's weight of an expert, in a form that broadcasts to the results."""
        weights = tl.sum(tl.where(self.places == place, self.weights, 0.0), 2)
        if cta.plan.batch_rows > 1:
            return cta.layouts.for_each_column(weights)
        else:
            return tl.sum(tl.sum(weights, 1), 0)


@triton.jit
def choose_experts(cta: CTA, layer: tl.tensor, tag: tl.tensor) -> Routing:
    """Wait for the scores, and take each row's best. Whatever the scores are, a row gets `top_k` different experts."""
    experts: tl.constexpr = cta.plan.dims.experts
    row, _, expert = _grid(cta)
    live = (row < cta.plan.batch_rows) & cta.is_live(row) & is_in_team(cta.index)
    offsets = cta.plan.buffers.scores + row * row_words(experts.scores) + expert
    if experts.scaled:
        scales = tl.load(
            cta.model.vectors.expert_scales + layer * experts.count + expert, mask=expert < experts.count, other=0.0
        )
    words = cta.exchange.receive(offsets, tag, live & (expert < padded_inputs(experts.count, 1)))
    words = cta.layouts.rows_in_warps(words)

    keys, choice = _keys(cta, words, expert), words * 0
    for number in tl.static_range(1, experts.top_k + 1):
        is_best = keys == tl.max(keys, 2, keep_dims=True)
        keys, choice = tl.where(is_best, _TAKEN, keys), tl.where(is_best & live, number, choice)
    # Each thread gets every row's choices, because Triton's sum across warps conflicts in shared memory's banks.
    by_row = cta.layouts.regrid((choice << CHOICE_BITS * row).permute(1, 0, 2), expert.shape[2], 4)
    choices = tl.sum(by_row, 1, keep_dims=True)
    if cta.plan.batch_rows > 1:
        places = tl.where(choices != 0, tl.cumsum((choices != 0).to(tl.int32), 2), 0) - 1
    else:
        places = choices - 1
    cta.tiles.start_experts(places)

    if (cta.batch.keep_logits != 0) & cta.is_leader():
        at = ((cta.step.number * cta.plan.batch_rows + row) * cta.plan.dims.layers + layer) * experts.top_k
        tl.store(cta.batch.choices + at + choice - 1, expert + row * 0, mask=choice > 0)
    weights = _weights(cta, to_values(words), choice > 0, expert)
    if experts.scaled:
        weights *= scales
    return Routing(places, choices, weights)


@triton.jit
def is_in_team(index: CTAIndex) -> tl.tensor:
    """Return whether a CTA has rows of the experts.

    Each team gets an expert in every layer, so these CTAs always publish something. Any other could fall a round
    behind, and must not wait for the scores.
    """
    plan: tl.constexpr = index.plan
    return (index.in_lane < plan.teams * plan.team_size) & (index.in_lane % plan.team_size < plan.expert_blocks)


@triton.jit
def team_places(index: CTAIndex, places: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the start and the end of the places that a CTA's team takes. They lie `plan.teams` apart."""
    return index.in_lane // index.plan.team_size, tl.where(is_in_team(index), _highest(places) + 1, 0)


@triton.jit
def expert_at(places: tl.tensor, expert: tl.tensor, place: tl.tensor) -> tl.tensor:
    return _highest(tl.where(places == place, expert, 0))


@triton.jit
def _keys(cta: CTA, words: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """Return integers in the order of the scores. Their low bits all differ, and give a tie to the lowest id."""
    low: tl.constexpr = max(cta.plan.padded_experts - 1, TAG_MASK)
    ordered = tl.maximum(words ^ ((words >> 31) & 0x7FFFFFFF), _TAKEN + low + 1)
    return tl.where(expert < cta.plan.dims.experts.count, (ordered | low) - expert, _TAKEN)


@triton.jit
def _weights(cta: CTA, scores: tl.tensor, is_chosen: tl.tensor, expert: tl.tensor) -> tl.tensor:
    experts: tl.constexpr = cta.plan.dims.experts
    counts = is_chosen if experts.renormalised else expert < experts.count
    scores = tl.where(counts, scores, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 2, keep_dims=True))
    return tl.where(is_chosen, weights / tl.sum(weights, 2, keep_dims=True), 0.0)


@triton.jit
def _grid(cta: CTA) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return cta.layouts.grid(_ROWS, 1, tl.constexpr(cta.plan.padded_experts), 4)


@triton.jit
def _highest(values: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(tl.max(values, 2), 1), 0)


@triton.jit
def _total(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tl.sum(values, 2), 1), 0)
