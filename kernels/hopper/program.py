"""What every phase of the kernel is handed: the launch's arguments and its compile-time constants."""

from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from kogtune.kernels.compiler import Constants, record
from kogtune.kernels.dimensions import Dimensions
from kogtune.kernels.hopper.config import HopperConfig
from kogtune.kernels.hopper.exchange import Exchange
from kogtune.kernels.hopper.ring import Ring, RingShape
from kogtune.kernels.plan import Plan

# The fields below hold tensors and numbers on the host, and pointers and scalars on the device.


class Model(NamedTuple):
    """All but the streamed matrices. The kernel never reads a tensor that the model's dimensions rule out."""

    embedding: Any  # [vocab, padded hidden]
    qkv_gain: Any  # [layers, hidden]
    gate_up_gain: Any  # [layers, hidden]
    head_gain: Any  # [hidden]
    qk_gain: Any  # [layers, 2, head_dim]
    qkv_bias: Any  # each bias is [layers, rows]
    out_bias: Any
    gate_up_bias: Any
    down_bias: Any
    windows: Any  # [layers]
    norm_eps: Any


class Cache(NamedTuple):
    k: Any  # [layers, kv_heads, capacity, head_dim]
    v: Any
    cos: Any  # [capacity, head_dim / 2]
    sin: Any
    capacity: Any


class Request(NamedTuple):
    start: Any  # the position of the first step; the cache holds all before it
    steps: Any
    given: Any  # the inputs of the first steps; later steps take the token just chosen
    given_count: Any
    is_end: Any  # [vocab]: 1 for a token that ends the reply
    temperature: Any
    seed: Any
    chosen: Any  # [steps], in pinned host memory
    cancel: Any  # [1], in pinned host memory
    logits: Any  # [steps, vocab], written only if `keep_logits`
    keep_logits: Any


@dataclass(frozen=True)
class Build(Constants):
    """Everything that the kernel's code depends on."""

    dims: Dimensions
    dtype: str  # "bf16" or "fp16"
    config: HopperConfig

    @property
    def plan(self) -> Plan:
        return Plan(self.dims, self.config.programs, self.config.warps, self.config.tile_width)

    @property
    def ring(self) -> RingShape:
        config = self.config
        return RingShape(
            stages=config.ring_kib // config.tile_kib,
            tile_rows=config.warps,
            tile_width=config.tile_width,
            copies_per_tile=config.tile_kib // config.copy_kib,
            segment=gcd(256, *(matrix.padded_width for matrix in self.dims.matrices)),
            in_flight=config.in_flight_kib // config.copy_kib,
            catch_up=config.catch_up_kib // config.copy_kib,
        )


@record
class Program:
    model: gl.tuple
    cache: gl.tuple
    request: gl.tuple
    ring: Ring
    exchange: Exchange
    plan: gl.constexpr
    config: gl.constexpr
