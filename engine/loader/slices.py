"""Maps each of a rank's weights to the slice of a checkpoint tensor that fills it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kogtune.engine.model.weights import Linear, Weights
from kogtune.kernels.dimensions import Dimensions, ceil_div

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class WeightSlice:
    """A slice of a checkpoint tensor, and the view of a rank's weights that it is copied into."""

    name: str
    shape: tuple[int, ...]  # the shape of the whole stored tensor
    index: tuple[slice, ...]  # this rank's part of it, which may be empty
    view: Tensor  # the destination, which has the same elements in the same order

    def fill(self, part: Tensor) -> None:
        self.view.copy_(part.reshape(self.view.shape))


def embedding_name(dims: Dimensions) -> str:
    return "model.tok_embeddings.weight" if dims.delay else "model.embed_tokens.weight"


def weight_slices(weights: Weights) -> Iterator[WeightSlice]:
    """Yield a slice for every checkpoint tensor that this rank needs."""
    dims, head = weights.sharding.whole, weights.head
    yield _share(embedding_name(dims), weights.embedding, weights.rank, 0, dims.vocab)
    if dims.delay and dims.delay.head == "own lane":
        yield _by_lane(HEAD, head.weight, weights)
    elif weights.untied_embedding is not None:
        yield _share(HEAD, head.weight.flatten(0, 1), weights.rank, 0, dims.vocab)
    yield from _norm_weight("model.norm", head)
    for layer in range(dims.layers):
        yield from (_laneformer_layer if dims.delay else _ordinary_layer)(weights, layer, f"model.layers.{layer}.")


def _ordinary_layer(weights: Weights, layer: int, prefix: str) -> Iterator[WeightSlice]:
    """Yield a layer's slices. Matrices that read the residual are cut by rows, and those that add to it by columns."""
    dims, rank = weights.sharding.whole, weights.rank
    q_rows, kv_rows = dims.heads * dims.head_dim, dims.kv_heads * dims.head_dim

    def by_rows(linear: Linear, parts: dict[str, int]) -> Iterator[WeightSlice]:
        bias = {} if linear.bias is None else {"bias": linear.bias}
        sizes = [ceil_div(rows, weights.sharding.ranks) for rows in parts.values()]
        for kind, stacked in ({"weight": linear.weight[0]} | bias).items():
            for (part, rows), view in zip(parts.items(), torch.split(stacked, sizes), strict=True):
                yield _share(f"{prefix}{part}.{kind}", view, rank, 0, rows)

    def by_columns(linear: Linear, parts: dict[str, int]) -> Iterator[WeightSlice]:
        [(part, columns)] = parts.items()
        yield _share(f"{prefix}{part}.weight", linear.weight[0], rank, 1, columns)
        if linear.bias is not None:  # the bias must be added once, so rank 0 gets all of it
            yield _share(f"{prefix}{part}.bias", linear.bias, rank, 0, dims.hidden)

    # What a checkpoint calls each matrix: its parts with their lengths along the cut, and the norm before it.
    stored = {
        "qkv": (
            {"self_attn.q_proj": q_rows, "self_attn.k_proj": kv_rows, "self_attn.v_proj": kv_rows},
            "input_layernorm",
        ),
        "out": ({"self_attn.o_proj": q_rows}, None),
        "gate_up": ({"mlp.gate_proj": dims.ffn, "mlp.up_proj": dims.ffn}, "post_attention_layernorm"),
        "down": ({"mlp.down_proj": dims.ffn}, None),
    }
    for phase in dims.layer.phases:
        if phase.matrix:
            linear, (parts, norm) = weights.linears[phase.matrix.name, layer], stored[phase.matrix.name]
            yield from (by_columns if phase.op == "add" else by_rows)(linear, parts)
            yield from _norm_weight(f"{prefix}{norm}", linear)
    if weights.qk_norm_weight is not None:
        yield _whole(f"{prefix}self_attn.q_norm.weight", weights.qk_norm_weight[layer, 0])
        yield _whole(f"{prefix}self_attn.k_norm.weight", weights.qk_norm_weight[layer, 1])


def _laneformer_layer(weights: Weights, layer: int, prefix: str) -> Iterator[WeightSlice]:
    """Yield a Laneformer layer's slices. Its matrices are stored as `[lanes, outputs, width]`."""
    lane, linears = weights.sharding.lane, weights.linears
    rows = [heads * lane.head_dim for heads in (lane.heads, lane.kv_heads, lane.kv_heads)]
    q, k, v = torch.split(linears["qkv", layer].weight, rows, 1)
    gate, up = linears["gate_up", layer].weight.chunk(2, 1)
    # Laneformer's RoPE rotates adjacent pairs and ours rotates halves, so reorder the query and key rows alike. That
    # leaves the scores unchanged.
    for name, view in {"wq": q, "wk": k}.items():
        weight_slice = _by_lane(f"{prefix}attention.{name}.weight", view, weights)
        yield replace(weight_slice, view=torch.unflatten(view, 1, (-1, 2, lane.head_dim // 2)).swapaxes(2, 3))
    views = {
        "attention.wv": v,
        "attention.wo": linears["out", layer].weight,
        "feed_forward.w1": gate,
        "feed_forward.w3": up,
        "feed_forward.w2": linears["down", layer].weight,
    }
    yield from (_by_lane(f"{prefix}{name}.weight", view, weights) for name, view in views.items())
    yield from _norm_weight(f"{prefix}attention_norm", linears["qkv", layer])
    yield from _norm_weight(f"{prefix}ffn_norm", linears["gate_up", layer])


def _share(name: str, view: Tensor, rank: int, axis: int, length: int) -> WeightSlice:
    """Return a rank's slice of a tensor that has `length` along `axis`. Each rank takes as much as `view` holds."""
    start, stop = (min(place * view.shape[axis], length) for place in (rank, rank + 1))
    shape = *view.shape[:axis], length, *view.shape[axis + 1 :]
    return WeightSlice(name, shape, (slice(None),) * axis + (slice(start, stop),), view.narrow(axis, 0, stop - start))


def _by_lane(name: str, view: Tensor, weights: Weights) -> WeightSlice:
    return _share(name, view, weights.rank, 0, weights.sharding.lanes)


def _whole(name: str, view: Tensor) -> WeightSlice:
    return _share(name, view, 0, 0, len(view))


def _norm_weight(norm: str, linear: Linear) -> Iterator[WeightSlice]:
    if linear.norm_weight is not None:
        yield _whole(f"{norm}.weight", linear.norm_weight)
