"""Describes the heads of a model's attention layers. This module doesn't import Triton."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GlobalHeads:
    """The heads of the layers that have no sliding window, in a model that gives those layers their own."""

    kv_heads: int
    head_dim: int  # a multiple of the other layers'
    values_from_keys: bool  # there is no matrix for the values, which are the keys before their norm and RoPE


@dataclass(frozen=True)
class Attention:
    """The layers whose heads have one shape. Each shape has its own matrices, and its own copy of the kernel's code."""

    prefix: str  # of the names of its matrices and buffers
    layers: tuple[int, ...]
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    first_angle: int  # its first column in the RoPE tables
    plane_width: int  # of the KV pool; see paging.py
    scale: float  # of the scores
    gated: bool
    values_from_keys: bool

    @property
    def group(self) -> int:
        """The number of query heads that share a KV head."""
        return self.heads // self.kv_heads

    @property
    def query_rows(self) -> int:
        """The QKV matrix's rows for the queries, with their gates."""
        return self.heads * (1 + self.gated) * self.head_dim

    @property
    def qkv_width(self) -> int:
        return self.query_rows + (2 - self.values_from_keys) * self.kv_heads * self.head_dim

    @property
    def head_planes(self) -> int:
        """The number of the KV pool's planes that one head takes."""
        return self.head_dim // self.plane_width
