"""The format in which programs hand each other activations.

A word is 24 bits of payload (the top of an fp32) over an 8-bit tag that numbers the round. Under the
`tagged` protocol a reader polls the words themselves. Under `counter`, all programs meet at a grid
barrier between phases, and then read once.

A buffer may be rewritten only once each of its readers has published something that the writer has
since heard. The order of a layer's phases gives that, as long as a program with no rows in a phase
skips the read. Tag 0 is the cleared workspace, and a buffer written once in a launch must be written
in every layer after, or never be read again, as an old tag could come round.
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
    """The increments sum to 2**31, so the counter's top bit flips when the last program arrives."""
    return tl.where(cta == 0, 2**31 - ctas, 0) + 1
