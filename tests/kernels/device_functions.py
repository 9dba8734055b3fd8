"""Small kernels that call single device functions, for test_device_functions.py to run in the interpreter.

The interpreter's process imports this module. It doesn't import torch, so that process starts quickly.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.attention.pages import PageTables
from kogtune.kernels.common.attention.shares import deal_shares
from kogtune.kernels.common.sync.cta_index import CTAIndex, first_task
from kogtune.kernels.common.sync.words import next_tag, pair_tag, pair_tag_mask, to_pairs, untag_pairs
from kogtune.kernels.interpreter import run_cta
from kogtune.kernels.unpack import unpack

PAIRS, TAGS, MAX_CTAS, MAX_SHARES = (tl.constexpr(size) for size in (1 << 16, 256, 256, 2048))
SHARE_FIELDS = "row", "kv_head", "split", "splits", "start", "end", "stride", "oldest", "rows"


def entry():
    return lambda name, signature, arguments: run_cta(globals()[name], signature, arguments, 0, 1)


@triton.jit
def send_pairs(first, second, tag, received, tag_bits):
    """Pack and tag each pair as a writer does, and unpack it into `received` as a reader does."""
    dtype: tl.constexpr = received.dtype.element_ty
    at = tl.arange(0, PAIRS)
    words = to_pairs(tl.load(first + at), tl.load(second + at), dtype) | pair_tag(tag, dtype)
    tl.store(tag_bits + at, (words & pair_tag_mask(dtype) != 0).to(tl.int32))
    tl.store(received.to(tl.pointer_type(tl.int32)) + at, untag_pairs(words, pair_tag(tag, dtype), dtype))


@triton.jit
def next_tags(following):
    tl.store(following + tl.arange(0, TAGS), next_tag(tl.arange(0, TAGS)))


@triton.jit
def list_shares(positions, continuing, layer, places, windows, count, firsts, shares, build: tl.constexpr):
    """Store the number of a step's shares, each CTA's first share, and the `SHARE_FIELDS` of every share."""
    plan: tl.constexpr = build.plan
    ctas, each = tl.arange(0, MAX_CTAS), tuple(tl.load(positions + row) for row in range(plan.batch_rows))
    tables = PageTables(places, 0, 0, places, windows, CTAIndex(ctas, 0, plan), build.machine)  # no page is looked up
    deal = deal_shares(plan.attentions[0], build.config, each, continuing)
    tl.store(count, deal.count())
    tl.store(firsts + ctas, first_task(tables.index))

    task = tl.arange(0, MAX_SHARES)
    row = deal.row(task) + 0 * task
    share = deal.share(task, tables, layer, row, tl.load(positions + row))
    fields = row, share.kv_head, share.split, share.splits, share.start, share.end, share.stride, share.cached.oldest
    fields += (share.rows,)
    for field in tl.static_range(len(fields)):
        tl.store(shares + task * len(fields) + field, fields[field])


@triton.jit
def unpack_rows(words, values, bits, is_float):
    """Unpack 16 rows of 256 columns."""
    dtype: tl.constexpr = values.dtype.element_ty
    row = tl.arange(0, 16)[:, None]
    if bits == 8:
        unpacked = unpack(tl.load(words + row * 64 + tl.arange(0, 64)[None, :]), "fp8", dtype)
    elif is_float:
        unpacked = unpack(tl.load(words + row * 32 + tl.arange(0, 32)[None, :]), "mxfp4", dtype)
    else:
        unpacked = unpack(tl.load(words + row * 32 + tl.arange(0, 32)[None, :]), "int4", dtype)
    tl.store(values + row * 256 + tl.arange(0, 256)[None, :], unpacked)
