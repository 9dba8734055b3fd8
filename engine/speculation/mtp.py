"""Decides how far the model's MTP head drafts, and when n-grams draft in its place."""

from collections.abc import Sequence

from kogtune.engine.speculation.drafter import DraftState
from kogtune.engine.speculation.lengths import NEVER
from kogtune.kernels.common.parameters import WEIGHT_BYTES
from kogtune.kernels.dimensions import Dimensions, ceil_div


def prior(evidence: int) -> float:
    """Return how often one of the head's drafts is taken to be right, until a request has shown otherwise."""
    return 0.75


def pass_cost(dims: Dimensions) -> float:
    """Return the time of one of the head's passes as a share of a plain step's, going by the bytes that each reads."""
    step_bytes = dims.streamed_bytes(WEIGHT_BYTES)
    layer_bytes = (step_bytes - dims.head.bytes(WEIGHT_BYTES)) / dims.layers
    return (layer_bytes + sum(len(it.layers) * it.bytes(WEIGHT_BYTES) for it in dims.mtp_matrices)) / step_bytes


def best_depth(states: Sequence[DraftState], spare_rows: int, row_cost: float, pass_cost: float) -> int:
    """Return how many drafts the head should make in each step. Every sequence waits for its passes."""
    drafting = min(len(states), spare_rows)
    if not drafting:
        return 0
    cost, most = row_cost + pass_cost * len(states) / drafting, ceil_div(spare_rows, len(states))
    return max(state.mtp_acceptance.best_length(0, most, cost) for state in states)


def least_better_match(state: DraftState, rows: int, depth: int) -> int:
    """Return the shortest n-gram match whose draft in `rows` rows should beat the head's, or `NEVER`."""
    usual = state.mtp_acceptance.expected_tokens(0, min(depth, rows))[-1]
    return next((it for it in range(1, NEVER) if state.acceptance.expected_tokens(it, rows)[-1] > usual), NEVER)
