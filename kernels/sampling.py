"""Samples by argmax: the best `logit + temperature * Gumbel noise` is an exact draw from the softmax.

So a CTA never needs another's logits, only its best candidate. engine/sampling/sampler.py does the same in torch.
"""

import triton
import triton.language as tl

ID_BITS = tl.constexpr(24)
MAX_VOCAB = (1 << 24) - 1  # a count of tokens must fit a word's payload
_ID_MASK = tl.constexpr(MAX_VOCAB)

UNIT_MASS = tl.constexpr(2.0**36)  # the likeliest token's mass; the largest vocabulary's total fits in 60 bits
MAX_LOGPROBS = 20  # the most alternatives to a token, as in OpenAI's API
IN_PROMPT = tl.constexpr(1 << 30)  # added to a token's count in the reply if the prompt has it too
# The logit of an end token before `min_tokens`. It is finite, so that a grammar that allows nothing else can end.
DISCOURAGED = tl.constexpr(-1e30)


@triton.constexpr_function
def mask_words(vocab: int) -> int:
    """Return the length of a grammar's mask, which has a bit for each token."""
    return -(-vocab // 32)


@triton.jit
def _splitmix64(state: tl.tensor) -> tl.tensor:
    state += 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)


@triton.jit
def _gumbel_noise(seed: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Return noise that depends only on the arguments, so a reply doesn't depend on which CTA scored which id."""
    counter = (position.to(tl.uint64) << ID_BITS) | ids.to(tl.uint64)
    bits = _splitmix64(_splitmix64(seed) ^ counter) >> 41
    uniform = (bits.to(tl.int32).to(tl.float32) + 0.5) * (1.0 / 8388608.0)  # 23 bits: never 0 or 1 in fp32
    return -tl.log(-tl.log(uniform))


@triton.jit
def noisy_scores(
    logits: tl.tensor, ids: tl.tensor, position: tl.tensor, temperature: tl.tensor, seed: tl.tensor
) -> tl.tensor:
    return logits + temperature * _gumbel_noise(seed, position, ids)


@triton.jit
def to_mass(log_ratios: tl.tensor) -> tl.tensor:
    """Turn logits, less the highest, into integer weights. Their sum has the same bits in any order."""
    return (tl.exp(log_ratios) * UNIT_MASS + 0.5).to(tl.int64)


@triton.jit
def ordered(values: tl.tensor) -> tl.tensor:
    """Map fp32 values to integer keys from 0 to 2**32 - 1 that sort in the same order."""
    bits = values.to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) + 0x80000000


@triton.jit
def from_ordered(keys: tl.tensor) -> tl.tensor:
    bits = (keys - 0x80000000).to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def pack_score(scores: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Pack scores and ids into 56-bit integers that sort by score. The lowest id wins a tie, as in torch."""
    return (ordered(scores) << ID_BITS) | (_ID_MASK - ids).to(tl.int64)


@triton.jit
def unpack_id(packed: tl.tensor) -> tl.tensor:
    return _ID_MASK - (packed & _ID_MASK).to(tl.int32)
