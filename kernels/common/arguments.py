"""Defines a launch's arguments. Their fields hold tensors on the host, and pointers on the device."""

from typing import Any, NamedTuple

from kogtune.kernels.sharding import ShardingPlan


class Model(NamedTuple):
    """A rank's weights. A tensor that the model doesn't have is None, and the kernel never reads it."""

    weights: Any  # a tuple in the order of `Dimensions.matrices`; each is [layers, local lanes, rows, padded width]
    embedding: Any  # [the rank's vocabulary, padded hidden]
    norm_weights: Any  # a tuple like `weights`; each is [layers, width]
    qk_norm_weight: Any  # [layers, 2, head_dim]
    biases: Any  # a tuple like `weights`; each is [layers, rows]
    windows: Any  # [layers]
    norm_eps: Any


class Cache(NamedTuple):
    """A rank's KV cache, and the RoPE tables."""

    k: Any  # [layers, the rank's KV heads, capacity, head_dim]
    v: Any
    cos: Any  # [capacity, head_dim / 2]
    sin: Any
    capacity: Any


class Request(NamedTuple):
    """What one launch is to decode, how it samples, and where it writes its results."""

    start: Any  # the position of the first step; the cache holds every earlier position
    steps: Any
    given: Any  # the input tokens of the first steps; each later step takes the token just chosen
    given_count: Any
    is_end: Any  # [vocab]: 1 for a token that ends the reply
    temperature: Any
    seed: Any
    filtered: Any  # whether top_k, top_p and min_p_gap apply
    top_k: Any  # at most the size of the vocabulary
    top_p: Any
    min_p_gap: Any  # how far a logit may lie below the highest
    chosen: Any  # [steps], in pinned host memory
    cancel: Any  # [1], in pinned host memory
    logits: Any  # [steps, the rank's vocabulary]; only one step's unless `keep_logits` is set
    keep_logits: Any
    trace: Any  # [CTAs, steps, phases, 3], zeroed; only a traced build writes it


class Peers(NamedTuple):
    """How a rank reaches the other lanes. The kernel never reads this if there is only one lane."""

    buffers: Any  # a tuple of every rank's peer buffer
    buffer: Any  # this rank's peer buffer
    first_lane: Any
    link_ns: Any  # in a rehearsal, how long words take to cross a link


def signature(dtype: str, sharding: ShardingPlan) -> dict[str, Any]:
    """Return the Triton types of the arguments that both kernels take. `dtype` is "bf16" or "fp16"."""
    stored = f"*{dtype}"
    per_matrix = (stored,) * len(sharding.whole.matrices)
    return {
        "model": Model(
            weights=per_matrix,
            embedding=stored,
            norm_weights=per_matrix,
            qk_norm_weight=stored,
            biases=per_matrix,
            windows="*i32",
            norm_eps="fp32",
        ),
        "cache": Cache(k=stored, v=stored, cos="*fp32", sin="*fp32", capacity="i32"),
        "request": Request(
            start="i32",
            steps="i32",
            given="*i32",
            given_count="i32",
            is_end="*i8",
            temperature="fp32",
            seed="u64",
            filtered="i32",
            top_k="i32",
            top_p="fp32",
            min_p_gap="fp32",
            chosen="*i32",
            cancel="*i32",
            logits="*fp32",
            keep_logits="i32",
            trace="*i64",
        ),
        "workspace": "*i32",
        "route_table": "*i32",
        "timeout_ms": "i32",
        "peers": Peers(buffers=("*i32",) * sharding.ranks, buffer="*i32", first_lane="i32", link_ns="u32"),
    }
