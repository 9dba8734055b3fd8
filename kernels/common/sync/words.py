"""Defines the tagged word, the format in which CTAs pass activations to each other.

A word is 24 bits of payload (the top of an fp32) above an 8-bit tag that numbers the round. Under the `tagged`
protocol, a reader polls the words until they have the round's tag. Under `counter`, all CTAs meet at a grid barrier
between phases, and then read once.

Every CTA reads all the inputs of a matrix, so a batch packs those as pairs: a word holds two 16-bit values, and the
first gives up one bit for the lowest bit of the tag. A float16 gives the last bit of its mantissa. A bfloat16 has none
to spare there, so it gives the first bit of its exponent, and keeps a range of 2**-62 to 2**65.
Outside it, a smaller value arrives as about 2**-63, and a larger one or a NaN as a wrong finite number.

A buffer may be rewritten only after each of its readers has published something that the writer has since received. The
order of a layer's phases ensures that, provided that a CTA with no rows in a phase skips the read.

Tag 0 marks the cleared workspace, and tags wrap from 254 to 1, so their lowest bit always alternates. A layer's buffers
count layers, and those that a pass writes once count passes. An old tag could pass for a new one if a word missed a
round. So within a launch a batch row's splits never get fewer, and an idle row wakes only after an even number of
steps: it has then missed an even number of rounds, and its old tags differ from the new one in their lowest bit.
A slot that holds one layer's tag for a whole step would repeat it after 127 steps, so a launch that drafts is shorter.
An expert's buffers change writers and readers with the routing, so a reader may not have seen the previous round's
words. They rely on a store reaching every copy within the several exchanges of a layer.
"""

import triton
import triton.language as tl

TAG_BITS = tl.constexpr(8)
TAG_MASK = tl.constexpr(255)
_LAST_TAG = tl.constexpr(254)
_EXPONENT_SHIFT = tl.constexpr(64)  # lowering a bfloat16's exponent by this much clears its top bit


@triton.jit
def next_tag(tag: tl.tensor) -> tl.tensor:
    return tl.where(tag == _LAST_TAG, 1, tag + 1)


@triton.jit
def tag_of_round(number: tl.tensor) -> tl.tensor:
    return number % _LAST_TAG + 1


@triton.jit
def earlier_tag(tag: tl.tensor, rounds: tl.constexpr) -> tl.tensor:
    return tl.where(tag > rounds, tag - rounds, tag - rounds + _LAST_TAG)


@triton.jit
def per_round(offsets: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """Return `offsets` in a form that seems to change with the tag.

    Otherwise plain Triton computes the addresses made from them once for the launch, and then spills them.
    """
    return offsets + (tag >> TAG_BITS << 12)  # whole pages, so that the compiler still knows the alignment


@triton.jit
def to_words(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True) & ~TAG_MASK


@triton.jit
def to_values(words: tl.tensor) -> tl.tensor:
    return (words & ~TAG_MASK).to(tl.float32, bitcast=True)


@triton.jit
def unfused(products: tl.tensor) -> tl.tensor:
    """Cut products to a word's precision before a sum. Otherwise the compiler picks which to fuse into an FMA."""
    return to_values(to_words(products))


@triton.constexpr_function
def pair_tag_mask(dtype: tl.dtype) -> int:
    return 1 << 14 if dtype == tl.bfloat16 else 1


@triton.jit
def pair_tag(tag: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return (tag & 1) * pair_tag_mask(dtype)


@triton.jit
def to_pairs(first: tl.tensor, second: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round two fp32 tensors to `dtype`, and pack them in untagged words."""
    if dtype == tl.bfloat16:
        first *= 1.0 / (1 << _EXPONENT_SHIFT)
    low = first.to(dtype).to(tl.uint16, bitcast=True).to(tl.int32) & ~pair_tag_mask(dtype)
    return low | (second.to(dtype).to(tl.uint16, bitcast=True).to(tl.int32) << 16)


@triton.jit
def untag_pairs(words: tl.tensor, tag: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return the bits of the two values in each word. Every word must have `tag`, as `pair_tag` gives it."""
    return words + ((_EXPONENT_SHIFT << 7 if dtype == tl.bfloat16 else 0) - tag)


@triton.jit
def counter_increment(cta: tl.tensor, ctas: tl.constexpr) -> tl.tensor:
    """Return what a CTA adds at the grid barrier. The increments sum to 2**31, so the last one flips the top bit."""
    return tl.where(cta == 0, 2**31 - ctas, 0) + 1
