"""Runs the attention phase: each CTA attends to its splits of the contexts, and then the splits are merged.

There are two ways to attend. by_head.py has the lowest latency for one short context. by_group.py reads each cache
entry once and uses the tensor cores, so it serves batches, and long contexts in the Hopper kernel.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.attention.by_group import attend_by_group
from kogtune.kernels.common.attention.by_head import attend_by_head
from kogtune.kernels.common.attention.shares import first_task, is_by_group, split_count
from kogtune.kernels.common.attention.softmax import merge_splits
from kogtune.kernels.common.cta import CTA


@triton.jit
def attend(cta: CTA, layer: tl.tensor, tag: tl.tensor) -> None:
    plan: tl.constexpr = cta.plan
    most_splits = plan.group_splits
    if plan.batch_rows > 1:
        attend_by_group(cta, layer, tag)
    elif plan.attends_by_group and is_by_group(plan, cta.config, cta.position(0)):
        attend_by_group(cta, layer, tag)
    else:
        attend_by_head(cta, layer, tag)
        most_splits = plan.head_splits
    cta.exchange.end_phase()
    if plan.most_splits > 1:
        _merge(cta, most_splits, tag)


@triton.jit
def _merge(cta: CTA, most_splits: tl.tensor, tag: tl.tensor) -> None:
    """Merge the rows that have several splits. Their heads go to the CTAs round-robin."""
    plan: tl.constexpr = cta.plan
    dealt = 0
    for row in range(plan.batch_rows):
        splits = split_count(cta.config, cta.position(row), most_splits)
        if splits > 1:
            for head in range(first_task(plan, cta.index.in_lane, dealt), plan.dims.heads, plan.ctas):
                merge_splits(cta, row, head, splits, tag)
            dealt += plan.dims.heads
    if dealt > 0:
        cta.exchange.end_phase()
