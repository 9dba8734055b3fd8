"""Holds what the host and the kernels agree on about drafts."""

import triton.language as tl

MAX_MATCH = tl.constexpr(16)  # a longer n-gram match counts as this long
CONTENDERS = tl.constexpr(4)  # how many different continuations of a match are counted, from the latest back
MAX_DRAFTING_STEPS = 126  # in one launch; with more, a row that wakes could find its tag on old words
MAX_DRAFTING_PASSES = 252  # the same limit for the passes of those steps, with an MTP head
# Each drafting sequence counts its accepted drafts in a field of `Step.accepted`, and the other rows share the first.
ACCEPTED_BITS = tl.constexpr(12)

# These stand where the kernel would send a token.
REJECTED = tl.constexpr(-2)  # the row followed a wrong draft, or the end of the reply
NO_DRAFT = tl.constexpr(-3)  # the row is idle in the next step

# A grammar's mask is followed by this many words: the tokens that the grammar forces next, and then `NO_DRAFT`s. If the
# first is `REJECTED`, the grammar couldn't follow the drafts, and the row's token doesn't count.
FORCED_WORDS = tl.constexpr(8)
