"""All that differs between NVIDIA GPUs, AMD GPUs and the interpreter.

Polls and publishes are relaxed atomics, at device scope or the system's. Triton has no such load or store: its
`volatile` is system scope on NVIDIA, and no scope at all on AMD, where each XCD has an L2 of its own. So NVIDIA gets
PTX, and AMD the functions in amdgpu.ll.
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
SITES = tl.constexpr(256)  # `site` is below this
_FIRST_NVIDIA = 80  # bfloat16 came with Ampere
_AMD = "gfx942", "gfx950"
_AMD_LIBRARY = {"kogtune": str(Path(__file__).with_name("amdgpu.ll"))}
_AMD_TICK_NS = tl.constexpr(10)
_AMD_SLEEP_NS = tl.constexpr(32)  # 64 cycles at about 2 GHz
_INTERPRETER_PAUSE_S = 0.001


@dataclass(frozen=True)
class Machine(Constants):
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
    """With `evict_first`, the stream leaves the caches to the KV entries and the exchange."""
    if not evict_first:
        return tl.load(pointers, mask, other=0.0)
    elif machine.is_amd:
        return tl.load(pointers, mask, other=0.0, cache_modifier=".cg")  # non-temporal; it drops eviction policies
    else:
        return tl.load(pointers, mask, other=0.0, eviction_policy="evict_first")


@triton.jit
def poll(
    machine: tl.constexpr, pointers: tl.tensor, wanted: tl.tensor, fallback: tl.tensor, outside: tl.constexpr = False
) -> tl.tensor:
    """With `outside`, the host or another GPU writes these words."""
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
    """With `outside`, the host or another GPU polls these words."""
    operands = pointers, wanted.to(tl.int32), words
    if machine.is_nvidia:
        _ptx(_scoped("mov.b32 $0, 0; @p st.relaxed.{}.global.b32 [$1], $3;", outside), "=&r,l,r,r", operands)
    elif machine.is_amd:
        _amd("kogtune_publish_outside" if outside else "kogtune_publish", operands)
    else:
        tl.store(pointers, words, wanted)


@triton.jit
def read_outside(machine: tl.constexpr, pointer: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """One word that the host or another GPU writes."""
    if machine.is_amd:
        return poll(machine, pointer, wanted, 0, True)
    else:
        return tl.load(pointer, wanted, other=0, volatile=True)


@triton.jit
def write_outside(machine: tl.constexpr, pointer: tl.tensor, word: tl.tensor) -> None:
    publish(machine, pointer, tl.cast(1, tl.int1), word, True)


@triton.jit
def read_constant(machine: tl.constexpr, pointers: tl.tensor) -> tl.tensor:
    """From a table that stays in L1. Unlike a load, this has no say in the layout of the tensors around it."""
    if machine.is_nvidia:
        load: tl.constexpr = "ld.global.nc.L1::evict_last.b32 $0, [$1];"
        return tl.inline_asm_elementwise(load, "=r,l", (pointers,), tl.int32, is_pure=True, pack=1)
    elif machine.is_amd:
        return _amd("kogtune_read_constant", (pointers,))
    else:
        return tl.load(pointers)


@triton.jit
def fence(machine: tl.constexpr) -> None:
    """Acquire and release, at device scope. The interpreter's programs are ordered by its atomics."""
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
    if machine.is_nvidia:
        return _ptx("mov.u64 $0, %globaltimer;", "=l", (), tl.int64)
    elif machine.is_amd:
        return _amd("kogtune_ticks", (0,), tl.int64) * _AMD_TICK_NS
    else:
        return tl.cast(_host_now_ns(), tl.int64)


@triton.jit
def cycles(machine: tl.constexpr) -> tl.tensor:
    """The SM's own clock, modulo 2**32."""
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
    """The XCD that runs this program, or 0. It can't be told from the program's id."""
    if machine.is_amd:
        return _amd("kogtune_xcd", (0,))
    else:
        return tl.cast(0, tl.int32)


@triton.jit
def site(machine: tl.constexpr) -> tl.tensor:
    """Where this program runs, finely enough to tell its chiplet: the SM, or AMD's XCD."""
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
    time.sleep(_INTERPRETER_PAUSE_S)  # there may be more programs than cores


@triton.constexpr_function
def _scoped(instructions: str, outside: bool) -> str:
    """The scope goes in the braces, and operand 2 sets the predicate `p`."""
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
