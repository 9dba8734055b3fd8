"""Runs the attention phase: each CTA attends to its splits of the contexts, and then the splits are merged.

There are two ways to attend. by_head.py has the lowest latency for one short context. by_group.py reads each cache
entry once and uses the tensor cores, so it serves batches, and long contexts.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.attention.by_group import attend_by_group
from kogtune.kernels.common.attention.by_head import attend_by_head
from kogtune.kernels.common.attention.shares import split_count
from kogtune.kernels.common.attention.softmax import merge_splits
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.parameters import NEVER

_NEVER = tl.constexpr(NEVER)


@triton.jit
def attend(cta: CTA, layer: tl.tensor, tag: tl.tensor) -> None:
    """Run the phase. Throughout this package, `layer` counts only the layers that have attention."""
    plan: tl.constexpr = cta.attention
    may_group: tl.constexpr = plan.by_group and cta.config.stream_positions != _NEVER
    if plan.batch_rows > 1 or (may_group and cta.position(0) >= cta.config.stream_positions):
        attend_by_group(cta, layer, tag)
        _merge(cta, tl.constexpr(plan.group_splits), tag)
    else:
        attend_by_head(cta, layer, tag)
        _merge(cta, tl.constexpr(plan.head_splits), tag)


@triton.jit
def _merge(cta: CTA, most_splits: tl.constexpr, tag: tl.tensor) -> None:
    """Merge the rows that have several splits. The heads of all rows go to the CTAs round-robin."""
    plan: tl.constexpr = cta.attention
    heads: tl.constexpr = plan.heads
    cta.exchange.end_phase()
    if most_splits > 1:
        for task in tl.range(cta.index.in_lane, plan.batch_rows * heads, plan.ctas, disable_licm=True):
            if cta.is_live(task // heads):
                splits = split_count(plan, cta.config, cta.position(task // heads), most_splits)
                if splits > 1:
                    merge_splits(cta, task // heads, task % heads, splits, most_splits, tag)
        if plan.batch_rows > 1 or split_count(plan, cta.config, cta.position(0), most_splits) > 1:
            cta.exchange.end_phase()
