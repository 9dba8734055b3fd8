"""A model's weights, held once, in the layout that prefill and every kernel share."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from kogtune.engine.spec import ModelSpec
from kogtune.kernels.dimensions import Dimensions, Matrix

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Projection:
    """One kind of matrix, stacked over the layers that have it."""

    matrix: Matrix
    padded: Tensor  # [layers, rows, padded width], zero past the width
    gain: Tensor | None  # [layers, width], of the RMSNorm before it
    bias: Tensor | None  # [layers, rows]

    @classmethod
    def allocate(cls, matrix: Matrix, layers: int, like: Tensor) -> Self:
        return cls(
            matrix,
            like.new_zeros(layers, matrix.rows, matrix.padded_width),
            like.new_empty(layers, matrix.width) if matrix.normed else None,
            like.new_empty(layers, matrix.rows) if matrix.biased else None,
        )

    def weight(self, layer: int) -> Tensor:
        return self.padded[layer, :, : self.matrix.width]

    def to(self, dtype: torch.dtype) -> Self:
        gain, bias = (None if vector is None else vector.to(dtype) for vector in (self.gain, self.bias))
        return replace(self, padded=self.padded.to(dtype), gain=gain, bias=bias)

    def by_checkpoint_name(self, layer: int, prefix: str, norm: str | None, parts: dict[str, int]) -> dict[str, Tensor]:
        """`parts` names the checkpoint's matrices that are stacked in this one, and their rows."""
        stacked = {"weight": self.weight(layer)} | ({} if self.bias is None else {"bias": self.bias[layer]})
        views = {
            f"{prefix}{part}.{kind}": view
            for kind, tensor in stacked.items()
            for part, view in zip(parts, torch.split(tensor, list(parts.values())), strict=True)
        }
        return views | ({} if self.gain is None else {f"{prefix}{norm}.weight": self.gain[layer]})


@dataclass(frozen=True)
class Weights:
    dims: Dimensions
    qkv: Projection
    out: Projection
    gate_up: Projection
    down: Projection
    head: Projection  # of one layer
    untied_embedding: Tensor | None  # shaped as the head's `padded`
    qk_gain: Tensor | None  # [layers, 2, head_dim]

    @classmethod
    def allocate(cls, spec: ModelSpec, device: str) -> Self:
        dims, like = spec.dims, torch.empty(0, dtype=getattr(torch, spec.dtype), device=device)
        head = Projection.allocate(dims.head, 1, like)
        return cls(
            dims,
            qkv=Projection.allocate(dims.qkv, dims.layers, like),
            out=Projection.allocate(dims.out, dims.layers, like),
            gate_up=Projection.allocate(dims.gate_up, dims.layers, like),
            down=Projection.allocate(dims.down, dims.layers, like),
            head=head,
            untied_embedding=None if spec.tied else like.new_zeros(head.padded.shape),
            qk_gain=like.new_empty(dims.layers, 2, dims.head_dim) if dims.qk_norm else None,
        )

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.qkv, self.out, self.gate_up, self.down, self.head

    @property
    def embedding(self) -> Tensor:
        padded = self.head.padded if self.untied_embedding is None else self.untied_embedding
        return padded[0, :, : self.dims.hidden]

    def to(self, dtype: torch.dtype) -> Self:
        converted = {
            name: field.to(dtype) for name, field in vars(self).items() if isinstance(field, Projection | Tensor)
        }
        return replace(self, **converted)  # type: ignore[arg-type]

    def by_checkpoint_name(self) -> dict[str, Tensor]:
        """A view of every weight, under the name that a Hugging Face checkpoint gives it."""
        dims = self.dims
        q_rows, kv_rows = dims.heads * dims.head_dim, dims.kv_heads * dims.head_dim
        qkv = {"self_attn.q_proj": q_rows, "self_attn.k_proj": kv_rows, "self_attn.v_proj": kv_rows}
        views = {EMBEDDING: self.embedding} | self.head.by_checkpoint_name(0, "", "model.norm", {"lm_head": dims.vocab})
        if self.untied_embedding is None:
            del views[HEAD]
        for layer in range(dims.layers):
            prefix = f"model.layers.{layer}."
            views |= self.qkv.by_checkpoint_name(layer, prefix, "input_layernorm", qkv)
            views |= self.out.by_checkpoint_name(layer, prefix, None, {"self_attn.o_proj": dims.hidden})
            gate_up = {"mlp.gate_proj": dims.ffn, "mlp.up_proj": dims.ffn}
            views |= self.gate_up.by_checkpoint_name(layer, prefix, "post_attention_layernorm", gate_up)
            views |= self.down.by_checkpoint_name(layer, prefix, None, {"mlp.down_proj": dims.hidden})
            if self.qk_gain is not None:
                views[f"{prefix}self_attn.q_norm.weight"] = self.qk_gain[layer, 0]
                views[f"{prefix}self_attn.k_norm.weight"] = self.qk_gain[layer, 1]
        return views
