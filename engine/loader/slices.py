"""Maps each of a rank's weights to the slice of a checkpoint tensor that fills it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kogtune.engine.loader.views import PackedRows, View, WeightSlice, expert_rows, lane_rows, stacked_rows
from kogtune.engine.model.spec import ModelSpec
from kogtune.engine.model.weights import Linear, Weights
from kogtune.kernels.dimensions import Dimensions, Experts, ceil_div
from kogtune.kernels.sharding import ShardingPlan
from kogtune.kernels.states import DeltaNet

HEAD = "lm_head.weight"
MTP = "mtp."  # starts the name of each of the MTP head's tensors
EVERY_EXPERT = "*"  # stands for the number of the expert in a tensor's name
_MIXER_NORM = "input_layernorm.weight"
_BRANCH_NORMS = "attention_layernorm", "feedforward_layernorm", "feedforward_layernorm_1", "feedforward_layernorm_2"


@dataclass(frozen=True)
class _Part:
    """A checkpoint's linear module, which is all or part of one of a layer's matrices."""

    name: str
    length: int  # along the axis that is cut between ranks
    copies: int = 1  # how many adjacent ranks hold the same share
    # If the module's rows are several runs that are each cut between ranks: those before this run, and those after.
    around: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class _Stored:
    """What a checkpoint calls one of a layer's matrices."""

    parts: list[_Part]
    norm: str | None = None  # the weight of the norm before the matrix


def embedding_name(dims: Dimensions) -> str:
    return "model.tok_embeddings.weight" if dims.delay else "model.embed_tokens.weight"


def expected_tensors(spec: ModelSpec) -> list[WeightSlice]:
    """List the tensors that the model needs, as they are stored in 16 bits, without allocating any memory."""
    spec = spec.with_formats({})
    return list(weight_slices(Weights.allocate(spec, ShardingPlan(spec.dims), 0, "meta")))


def weight_slices(weights: Weights) -> Iterator[WeightSlice]:
    """Yield a slice for every checkpoint tensor that this rank needs."""
    dims, head, rank = weights.sharding.whole, weights.head, weights.rank
    yield _share(embedding_name(dims), weights.embedding, rank, 0, dims.vocab)
    if dims.delay and dims.delay.head == "own lane":
        yield _share(HEAD, lane_rows(head, range(head.matrix.rows)), rank, 0, dims.delay.lanes, ("head", 0))
    elif weights.untied_embedding is not None:
        yield _share(HEAD, stacked_rows(head, range(head.matrix.rows)), rank, 0, dims.vocab, ("head", 0))
    yield from _norm_weight("model.norm.weight", head)
    for layer in range(dims.model_layers):
        yield from (_laneformer_layer if dims.delay else _ordinary_layer)(weights, layer, f"model.layers.{layer}.")
    if dims.mtp:
        yield from _mtp_head(weights)


def _mtp_head(weights: Weights) -> Iterator[WeightSlice]:
    """Yield the MTP head's slices. Every rank has all of its input projection."""
    dims, head = weights.sharding.whole, weights.linears["mtp_head", 0]
    for half, name in enumerate(("embedding", "hidden")):
        linear = weights.linears["mtp_input", half]
        view = stacked_rows(linear, range(dims.hidden))
        yield _share(f"{MTP}fc.weight", view, half, 1, 2 * dims.hidden, ("mtp_input", half))
        yield from _norm_weight(f"{MTP}pre_fc_norm_{name}.weight", linear)
    yield from _ordinary_layer(weights, dims.model_layers, f"{MTP}layers.0.")
    yield from _norm_weight(f"{MTP}norm.weight", head)
    original = embedding_name(dims) if weights.untied_embedding is None else HEAD
    yield _share(original, stacked_rows(head, range(head.matrix.rows)), weights.rank, 0, dims.vocab, ("mtp_head", 0))


def _stored_matrices(sharding: ShardingPlan) -> dict[str, _Stored]:
    dims = sharding.whole
    ffn_norm = "pre_feedforward_layernorm.weight" if dims.branch_norms else "post_attention_layernorm.weight"
    gate, up, down = _ffn_parts("mlp", dims.ffn)
    matrices = {"gate_up": _Stored([gate, up], ffn_norm), "down": _Stored([down])}
    for it in dims.attentions:
        names, rows = "k" if it.values_from_keys else "kv", it.kv_heads * it.head_dim
        keys_and_values = (_Part(f"self_attn.{name}_proj", rows, sharding.kv_copies(it)) for name in names)
        matrices[f"{it.prefix}qkv"] = _Stored([_Part("self_attn.q_proj", it.query_rows), *keys_and_values], _MIXER_NORM)
        matrices[f"{it.prefix}out"] = _Stored([_Part("self_attn.o_proj", it.heads * it.head_dim)])
    if experts := dims.experts:
        matrices |= _stored_experts(experts, sharding.ranks, ffn_norm)
    if net := dims.deltanet:
        qkvz = [*_channel_runs("linear_attn.in_proj_qkv", net), _Part("linear_attn.in_proj_z", net.value_width)]
        matrices |= {
            "delta_qkvz": _Stored(qkvz, _MIXER_NORM),
            "delta_gates": _Stored([_Part(f"linear_attn.in_proj_{it}", net.value_heads) for it in "ba"]),
            "delta_out": _Stored([_Part("linear_attn.out_proj", net.value_width)]),
        }
    return matrices


def _stored_experts(experts: Experts, ranks: int, ffn_norm: str) -> dict[str, _Stored]:
    """Name the matrices as Gemma 4 does if they have their own norms, as gpt-oss with biases, and else as Qwen."""
    if experts.own_norms:
        router, router_norm, shared, routed = "router.proj", "router.scale", "mlp", "experts"
    else:
        router, router_norm = "mlp.router" if experts.biased else "mlp.gate", ffn_norm
        shared, routed = "mlp.shared_expert", "mlp.experts"
    scores = [_Part(router, experts.count, ranks), _Part("mlp.shared_expert_gate", 1, ranks)]
    *shared_gate_up, shared_down = _ffn_parts(shared, experts.shared_ffn)
    *gate_up, down = _ffn_parts(f"{routed}.{EVERY_EXPERT}", experts.ffn)
    return {
        "router": _Stored(scores[: 1 + experts.has_shared_gate], router_norm),
        "shared_gate_up": _Stored(shared_gate_up, ffn_norm),
        "shared_down": _Stored([shared_down]),
        "expert_gate_up": _Stored(gate_up, "pre_feedforward_layernorm_2.weight"),
        "expert_down": _Stored([down]),
    }


def _ffn_parts(module: str, width: int) -> list[_Part]:
    return [_Part(f"{module}.{it}_proj", width) for it in ("gate", "up", "down")]


def _channel_runs(name: str, net: DeltaNet) -> list[_Part]:
    """Return the queries, the keys and the values of a module that has a row for each channel."""
    runs = _end_to_end([net.key_width, net.key_width, net.value_width])
    return [_Part(name, len(run), around=(run.start, net.channels - run.stop)) for run in runs]


def _ordinary_layer(weights: Weights, layer: int, prefix: str) -> Iterator[WeightSlice]:
    """Yield a layer's slices. Matrices that read the residual are cut by rows, and the others by columns."""
    sharding, rank = weights.sharding, weights.rank

    def weight(linear: Linear, part: _Part, rows: range, axis: int) -> WeightSlice:
        name, matrix, routed = f"{prefix}{part.name}.weight", (linear.matrix.name, layer), linear.matrix.routed
        view = (expert_rows if routed else stacked_rows)(linear, rows)
        share = _share(name, view, rank // part.copies, axis + routed, part.length, matrix)
        return replace(_among(share, *part.around), is_routed=routed)

    def bias(linear: Linear, part: _Part, view: Tensor, length: int) -> WeightSlice:
        share = _share(f"{prefix}{part.name}.bias", view, rank // part.copies, view.dim() - 1, length)
        return replace(share, is_routed=linear.matrix.routed)

    def by_rows(linear: Linear, parts: list[_Part]) -> Iterator[WeightSlice]:
        shares = _end_to_end([ceil_div(part.length, sharding.ranks // part.copies) for part in parts])
        for part, rows in zip(parts, shares, strict=True):
            yield weight(linear, part, rows, 0)
        if linear.bias is not None:
            for part, rows in zip(parts, shares, strict=True):
                yield bias(linear, part, linear.bias[..., rows.start : rows.stop], part.length)

    def by_columns(linear: Linear, parts: list[_Part]) -> Iterator[WeightSlice]:
        [part] = parts
        yield weight(linear, part, range(linear.matrix.rows), 1)
        if linear.bias is not None:  # the bias must be added once, so rank 0 gets all of it
            yield bias(linear, part, linear.bias, linear.matrix.rows)

    matrices = _stored_matrices(sharding)
    for phase in (phase for module in sharding.whole.layer.modules_of(layer) for phase in module.phases):
        if phase.matrix:
            linear, stored = weights.linears[phase.matrix.name, layer], matrices[phase.matrix.name]
            yield from (by_rows if phase.matrix.normed else by_columns)(linear, stored.parts)
            yield from _norm_weight(f"{prefix}{stored.norm}", linear)
    if layer in sharding.whole.attention_layers:
        yield from _attention_vectors(weights, layer, f"{prefix}self_attn.")
    else:
        yield from _deltanet_vectors(weights, layer, f"{prefix}linear_attn.")
    vectors = weights.vectors
    if vectors.branch_norms is not None:
        for name, norm_weight in zip(_BRANCH_NORMS, vectors.branch_norms[layer], strict=False):
            yield _whole(f"{prefix}post_{name}.weight", norm_weight)
    for name, stack in (("layer_scalar", vectors.layer_scales), ("router.per_expert_scale", vectors.expert_scales)):
        if stack is not None:
            yield _whole(prefix + name, stack[layer])


def _attention_vectors(weights: Weights, layer: int, prefix: str) -> Iterator[WeightSlice]:
    dims = weights.sharding.whole
    number = dims.attention_layers.index(layer)
    if weights.qk_norm_weight is not None:
        for name, norm_weight in zip("qk", weights.qk_norm_weight[number], strict=True):
            yield _whole(f"{prefix}{name}_norm.weight", norm_weight[: dims.attention_of(layer).head_dim])
    if weights.vectors.sinks is not None:
        yield _share(f"{prefix}sinks", weights.vectors.sinks[number], weights.rank, 0, dims.heads)


def _deltanet_vectors(weights: Weights, layer: int, prefix: str) -> Iterator[WeightSlice]:
    net, lane, rank = weights.sharding.whole.deltanet, weights.sharding.lane.deltanet, weights.rank
    assert net and lane and weights.deltanet
    convolution, log_rates, rate_biases, norm = (stack[net.layers.index(layer)] for stack in weights.deltanet)
    shares = torch.split(convolution.T[:, None], [lane.key_width, lane.key_width, lane.value_width])
    for part, view in zip(_channel_runs(f"{prefix}conv1d.weight", net), shares, strict=True):
        yield _among(_share(part.name, view, rank, 0, part.length), *part.around)
    yield _share(f"{prefix}A_log", log_rates, rank, 0, net.value_heads)
    yield _share(f"{prefix}dt_bias", rate_biases, rank, 0, net.value_heads)
    yield _whole(f"{prefix}norm.weight", norm)


def _laneformer_layer(weights: Weights, layer: int, prefix: str) -> Iterator[WeightSlice]:
    """Yield a Laneformer layer's slices. Its matrices are stored as `[lanes, outputs, width]`."""
    lane, lanes = weights.sharding.lane, weights.sharding.lanes
    q_rows, kv_rows = lane.heads * lane.head_dim, lane.kv_heads * lane.head_dim
    matrices = {
        "qkv": {"attention.wq": q_rows, "attention.wk": kv_rows, "attention.wv": kv_rows},
        "out": {"attention.wo": lane.hidden},
        "gate_up": {"feed_forward.w1": lane.ffn, "feed_forward.w3": lane.ffn},
        "down": {"feed_forward.w2": lane.hidden},
    }
    for matrix, parts in matrices.items():
        for part, rows in zip(parts, _end_to_end(list(parts.values())), strict=True):
            view = lane_rows(weights.linears[matrix, layer], rows)
            weight_slice = _share(f"{prefix}{part}.weight", view, weights.rank, 0, lanes, (matrix, layer))
            is_rotated = part in ("attention.wq", "attention.wk")
            yield replace(weight_slice, view=_by_pairs(view, lane.head_dim)) if is_rotated else weight_slice
    yield from _norm_weight(f"{prefix}attention_norm.weight", weights.linears["qkv", layer])
    yield from _norm_weight(f"{prefix}ffn_norm.weight", weights.linears["gate_up", layer])


def _by_pairs(view: Tensor | PackedRows, head_dim: int) -> View:
    """Return each lane's rows in Laneformer's order: its RoPE rotates adjacent pairs, and ours rotates halves.

    Queries and keys are reordered alike, which leaves the scores unchanged.
    """
    halves = -1, 2, head_dim // 2
    if isinstance(view, PackedRows):
        return replace(view, rows=view.rows.view(halves).swapaxes(1, 2).flatten())
    return view.view(len(view), *halves, view.shape[-1]).swapaxes(2, 3)


def _end_to_end(sizes: list[int]) -> list[range]:
    return [range(sum(sizes[:place]), sum(sizes[: place + 1])) for place in range(len(sizes))]


def _share(
    name: str, view: View, rank: int, axis: int, length: int, matrix: tuple[str, int] | None = None
) -> WeightSlice:
    """Return a rank's slice of a tensor that has `length` along `axis`. Each rank takes as much as `view` holds."""
    start, stop = (min(place * view.shape[axis], length) for place in (rank, rank + 1))
    shape = *view.shape[:axis], length, *view.shape[axis + 1 :]
    index = tuple(slice(start, stop) if place == axis else slice(0, size) for place, size in enumerate(shape))
    return WeightSlice(name, shape, index, view.narrow(axis, 0, stop - start), matrix)


def _among(share: WeightSlice, before: int, after: int) -> WeightSlice:
    """Turn a slice of a run of rows into a slice of the tensor that has these further rows around the run."""
    rows, *rest = share.index
    shape = before + share.shape[0] + after, *share.shape[1:]
    return replace(share, shape=shape, index=(slice(before + rows.start, before + rows.stop), *rest))


def _whole(name: str, view: Tensor) -> WeightSlice:
    return _share(name, view, 0, 0, len(view))


def _norm_weight(name: str, linear: Linear) -> Iterator[WeightSlice]:
    if linear.norm_weight is not None:
        yield _whole(name, linear.norm_weight)
