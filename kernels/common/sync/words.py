"""Defines the tagged word, the format in which CTAs pass activations to each other.

A word is 24 bits of payload (the top of an fp32) above an 8-bit tag that numbers the round. Under the `tagged`
protocol, a reader polls the words until they have the round's tag. Under `counter`, all CTAs meet at a grid barrier
between phases, and then read once.

A buffer may be rewritten only after each of its readers has published something that the writer has since received. The
order of a layer's phases ensures that, provided that a CTA with no rows in a phase skips the read.

Tag 0 marks the cleared workspace, and tags wrap from 255 to 1. So once a launch has written a buffer, it must write
that buffer in every later layer or never read it again. Otherwise an old tag could pass for a new one.
"""

import triton
import triton.language as tl

TAG_BITS = tl.constexpr(8)
TAG_MASK = tl.constexpr(255)


@triton.jit
def next_tag(tag: tl.tensor) -> tl.tensor:
    return tl.where(tag == TAG_MASK, 1, tag + 1)


@triton.jit
def earlier_tag(tag: tl.tensor, rounds: tl.constexpr) -> tl.tensor:
    return tl.where(tag > rounds, tag - rounds, tag - rounds + TAG_MASK)


@triton.jit
def to_words(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True) & ~TAG_MASK


@triton.jit
def to_values(words: tl.tensor) -> tl.tensor:
    return (words & ~TAG_MASK).to(tl.float32, bitcast=True)


@triton.jit
def counter_increment(cta: tl.tensor, ctas: tl.constexpr) -> tl.tensor:
    """Return what a CTA adds at the grid barrier. The increments sum to 2**31, so the last one flips the top bit."""
    return tl.where(cta == 0, 2**31 - ctas, 0) + 1
