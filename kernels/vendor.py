"""Holds everything that differs between NVIDIA GPUs, AMD GPUs and the interpreter.

Polls and publishes are relaxed atomics, at device scope or system scope. Triton has no such load or store. Its
`volatile` has system scope on NVIDIA, and no scope at all on AMD, where each XCD has its own L2. So NVIDIA uses inline
PTX, and AMD uses the functions in amdgpu.ll.
"""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from kogtune.kernels.compiler import Constants, interpreter_only

INTERPRETER = "interpreter"
SITES = tl.constexpr(256)  # `site` returns less than this
_FIRST_NVIDIA = 80  # bfloat16 came with Ampere
_AMD = "gfx942", "gfx950"
_AMD_LIBRARY = {"kogtune": str(Path(__file__).with_name("amdgpu.ll"))}
_AMD_TICK_NS = tl.constexpr(10)
_AMD_SLEEP_NS = tl.constexpr(32)  # 64 cycles at about 2 GHz
_INTERPRETER_PAUSE_S = 0.001


@dataclass(frozen=True)
class Machine(Constants):
    """The architecture that a kernel is compiled for."""

    architecture: str  # "sm_89", "gfx942" or INTERPRETER

    @property
    def is_nvidia(self) -> bool:
        return self.architecture.startswith("sm_")

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def is_supported(self) -> bool:
        return self.target.arch >= _FIRST_NVIDIA if self.is_nvidia else self.architecture in (*_AMD, INTERPRETER)

    @property
    def warp_size(self) -> int:
        return 64 if self.is_amd else 32

    @property
    def target(self) -> GPUTarget:
        if self.is_amd:
            return GPUTarget("hip", self.architecture, self.warp_size)
        return GPUTarget("cuda", int(self.architecture.removeprefix("sm_")), self.warp_size)

    @property
    def compile_options(self) -> dict[str, Any]:
        return {"extern_libs": _AMD_LIBRARY} if self.is_amd else {}


HOPPER = Machine("sm_90")


@triton.jit
def load_weights(machine: tl.constexpr, pointers: tl.tensor, mask: tl.tensor, evict_first: tl.constexpr) -> tl.tensor:
    """Load weights. With `evict_first` they leave the caches first, which keeps the KV entries and exchange there."""
    if not evict_first:
        return tl.load(pointers, mask, other=0.0)
    elif machine.is_amd:
        return tl.load(pointers, mask, other=0.0, cache_modifier=".cg")  # non-temporal; AMD ignores eviction policies
    else:
        return tl.load(pointers, mask, other=0.0, eviction_policy="evict_first")


@triton.jit
def issue_loads(machine: tl.constexpr) -> None:
    """Keep NVIDIA's assembler from delaying earlier loads past this point, as it would do to save registers."""
    if machine.is_nvidia:
        _ptx("bar.warp.sync 0xffffffff; mov.b32 $0, 0;", "=r", ())


@triton.jit
def poll(
    machine: tl.constexpr, pointers: tl.tensor, wanted: tl.tensor, fallback: tl.tensor, outside: tl.constexpr = False
) -> tl.tensor:
    """Load the `wanted` words once, and `fallback` elsewhere. Set `outside` if the host or another GPU writes them."""
    operands = pointers, wanted.to(tl.int32), fallback
    if machine.is_nvidia:
        return _ptx(_scoped("mov.b32 $0, $3; @p ld.relaxed.{}.global.b32 $0, [$1];", outside), "=&r,l,r,r", operands)
    elif machine.is_amd:
        return _amd("kogtune_poll_outside" if outside else "kogtune_poll", operands)
    else:
        return tl.load(pointers, wanted, fallback)


@triton.jit
def publish(
    machine: tl.constexpr, pointers: tl.tensor, wanted: tl.tensor, words: tl.tensor, outside: tl.constexpr = False
) -> None:
    """Store the `wanted` words. Set `outside` if the host or another GPU polls them."""
    operands = pointers, wanted.to(tl.int32), words
    if machine.is_nvidia:
        _ptx(_scoped("mov.b32 $0, 0; @p st.relaxed.{}.global.b32 [$1], $3;", outside), "=&r,l,r,r", operands)
    elif machine.is_amd:
        _amd("kogtune_publish_outside" if outside else "kogtune_publish", operands)
    else:
        tl.store(pointers, words, wanted)


@triton.jit
def read_outside(machine: tl.constexpr, pointer: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Load one word that the host or another GPU writes."""
    if machine.is_amd:
        return poll(machine, pointer, wanted, 0, True)
    else:
        return tl.load(pointer, wanted, other=0, volatile=True)


@triton.jit
def write_outside(machine: tl.constexpr, pointer: tl.tensor, word: tl.tensor) -> None:
    """Store one word that the host or another GPU polls."""
    publish(machine, pointer, tl.cast(1, tl.int1), word, True)


@triton.jit
def read_constant(machine: tl.constexpr, pointers: tl.tensor) -> tl.tensor:
    """Load from a table that stays in L1. Unlike `tl.load`, this doesn't affect the layouts that Triton picks."""
    if machine.is_nvidia:
        load: tl.constexpr = "ld.global.nc.L1::evict_last.b32 $0, [$1];"
        return tl.inline_asm_elementwise(load, "=r,l", (pointers,), tl.int32, is_pure=True, pack=1)
    elif machine.is_amd:
        return _amd("kogtune_read_constant", (pointers,))
    else:
        return tl.load(pointers)


@triton.jit
def prefetch(machine: tl.constexpr, pointers: tl.tensor, wanted: tl.tensor) -> None:
    """Start bringing the `wanted` addresses into L2. Only NVIDIA has this hint."""
    if machine.is_nvidia:
        code: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
        _ptx(code, "=r,l,r", (pointers, wanted.to(tl.int32)))


@triton.jit
def uniform(machine: tl.constexpr, value: tl.tensor) -> tl.tensor:
    """Return an integer that a whole warp agrees on, in a form that shows NVIDIA's assembler that it does."""
    if not machine.is_nvidia:
        return value
    elif value.dtype.int_bitwidth == 64:
        low, high = uniform(machine, value.to(tl.int32)), uniform(machine, (value >> 32).to(tl.int32))
        return (high.to(tl.int64) << 32 | low.to(tl.uint32)).to(value.dtype)
    else:
        return _ptx("shfl.sync.idx.b32 $0, $1, 0, 31, 0xffffffff;", "=r,r", (value,))


@triton.jit
def fence(machine: tl.constexpr) -> None:
    """Acquire and release at device scope. The interpreter needs no fence, because its atomics order its CTAs."""
    if machine.is_nvidia:
        _ptx("fence.acq_rel.gpu; mov.b32 $0, 0;", "=r", ())
    elif machine.is_amd:
        _amd("kogtune_fence", (0,))


@triton.jit
def release_add(machine: tl.constexpr, counter: tl.tensor, increment: tl.tensor) -> tl.tensor:
    """Add to a counter with release order at device scope, and return its old value."""
    if machine.is_amd:
        _amd("kogtune_release", (0,))
        return tl.atomic_add(counter, increment, sem="relaxed", scope="gpu")
    else:
        return tl.atomic_add(counter, increment, sem="release", scope="gpu")


@triton.jit
def now_ns(machine: tl.constexpr) -> tl.tensor:
    """Return the device's timer. Its resolution depends on the card; probes/gpu/clock.py measures it."""
    if machine.is_nvidia:
        return _ptx("mov.u64 $0, %globaltimer;", "=l", (), tl.int64)
    elif machine.is_amd:
        return _amd("kogtune_ticks", (0,), tl.int64) * _AMD_TICK_NS
    else:
        return tl.cast(_host_now_ns(), tl.int64)


@triton.jit
def cycles(machine: tl.constexpr) -> tl.tensor:
    """Return the SM's cycle counter, modulo 2**32."""
    if machine.is_amd:
        return _amd("kogtune_cycles", (0,))
    else:
        return _ptx("mov.u32 $0, %clock;", "=r", ())


@triton.jit
def pause(machine: tl.constexpr, backoff_ns: tl.constexpr) -> None:
    if machine.is_nvidia:
        if backoff_ns > 0:
            _ptx("nanosleep.u32 $1; mov.b32 $0, 0;", "=r,r", (backoff_ns,))
    elif machine.is_amd:
        for _ in tl.static_range(backoff_ns // _AMD_SLEEP_NS):
            _amd("kogtune_sleep", (0,))
    else:
        _host_pause()


@triton.jit
def chiplet(machine: tl.constexpr) -> tl.tensor:
    """Return the XCD that runs this CTA on AMD, and 0 elsewhere. The CTA's id doesn't determine it."""
    if machine.is_amd:
        return _amd("kogtune_xcd", (0,))
    else:
        return tl.cast(0, tl.int32)


@triton.jit
def site(machine: tl.constexpr) -> tl.tensor:
    """Return where this CTA runs, precisely enough to tell its chiplet: the SM, or the XCD on AMD."""
    if machine.is_nvidia:
        return _ptx("mov.u32 $0, %smid;", "=r", ()) & (SITES - 1)
    elif machine.is_amd:
        return chiplet(machine)
    else:
        return tl.program_id(0)


@interpreter_only
def _host_now_ns() -> int:
    return time.monotonic_ns()


@interpreter_only
def _host_pause() -> None:
    time.sleep(_INTERPRETER_PAUSE_S)  # there may be more CTAs than cores


@triton.constexpr_function
def _scoped(instructions: str, outside: bool) -> str:
    """Return `instructions` with the scope in place of `{}`, after PTX that sets the predicate `p` from operand 2."""
    return f"{{ .reg .pred p; setp.ne.u32 p, $2, 0; {instructions.format('sys' if outside else 'gpu')} }}"


@triton.jit
def _ptx(
    code: tl.constexpr, constraints: tl.constexpr, operands: tl.tuple, dtype: tl.constexpr = tl.int32
) -> tl.tensor:
    return tl.inline_asm_elementwise(code, constraints, operands, dtype.value, is_pure=False, pack=1)


@tl.core.extern
def _amd(symbol: str, operands: tl.tuple, dtype: tl.dtype = tl.int32, _semantic: Any = None) -> tl.tensor:
    """Call a function of amdgpu.ll for each element. Triton can't call one that takes or returns nothing."""
    tensors = [_semantic.to_tensor(operand) for operand in operands]
    tensors = [_semantic.cast(tensor, tl.int64) if tensor.dtype.is_ptr() else tensor for tensor in tensors]
    overloads = {tuple(tensor.dtype for tensor in tensors): (tl.core._unwrap_if_constexpr(symbol), dtype)}
    return tl.core.extern_elementwise("", "", tensors, overloads, is_pure=False, _semantic=_semantic)
