"""The host's side of the kernel: compile it, and hand it its arguments."""

from collections.abc import Sequence
from typing import Any

from triton.compiler import CompiledKernel

from kogtune.kernels.compiler import compile_for_hopper
from kogtune.kernels.hopper.decode import decode
from kogtune.kernels.hopper.program import Build, Cache, Model, Request


def compile_decode(build: Build) -> CompiledKernel:
    stored = f"*{build.dtype}"
    signature = {
        **dict.fromkeys(("qkv", "out", "gate_up", "down", "head"), build.ring.descriptor_type(build.dtype)),
        "model": Model(**dict.fromkeys(Model._fields, stored))._replace(windows="*i32", norm_eps="fp32"),
        "cache": Cache(k=stored, v=stored, cos="*fp32", sin="*fp32", capacity="i32"),
        "request": Request(
            start="i32",
            steps="i32",
            given="*i32",
            given_count="i32",
            is_end="*i8",
            temperature="fp32",
            seed="u64",
            chosen="*i32",
            cancel="*i32",
            logits="*fp32",
            keep_logits="i32",
        ),
        "workspace": "*i32",
        "timeout_ms": "i32",
        "build": build,
    }
    return compile_for_hopper(decode, signature, build.config.warps, build.config.evict_first)


class DecodeKernel:
    """One build, loaded on the current device and bound to a model's weights and cache."""

    def __init__(self, build: Build, matrices: Sequence[Any], model: Model, cache: Cache) -> None:
        """`matrices` are contiguous `[..., padded width]` tensors, in the order of `Dimensions.matrices`."""
        self.build = build
        self.workspace_words = build.plan.buffers.end
        self._run = compile_decode(build)[build.config.programs, 1, 1]
        sources = (build.ring.describe(rows, rows.numel() // rows.shape[-1], rows.shape[-1]) for rows in matrices)
        self._bound = *sources, model, cache

    def launch(self, request: Request, workspace: Any, timeout_ms: int) -> None:
        """Start on the current stream. `workspace` is `workspace_words` int32 zeros."""
        self._run(*self._bound, request, workspace, timeout_ms, self.build)
