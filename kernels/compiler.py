"""Provides device records, compile-time constants and compiling without a GPU. All rely on Triton's internals."""

import hashlib
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar, cast, dataclass_transform

import triton
from triton._C import libtriton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.language.core import _aggregate

from kogtune.kernels.releases import STAGES_HOOK_KEY
from kogtune.kernels.version import kernel_sources

_EVICT_FIRST_POLICY = "0x12F0000000000000"  # the descriptor that `createpolicy.fractional.L2::evict_first` makes
_BULK_COPY = re.compile(r"(cp\.async\.bulk\.tensor\S+) ([^;]+);")
_PARTIAL_LOAD = re.compile(r"@%p\d+ ld\.shared\.(b32|b64) (%\w+),")
# Between these two comments, each warp waits on mbarriers and arrives at them by itself. See `_warp_by_warp`.
WARPS_APART, WARPS_TOGETHER = "// warps apart", "// warps together"
_APART = re.compile(f"{WARPS_APART}.*?{WARPS_TOGETHER}", re.DOTALL)
_global_state_lock = threading.Lock()  # Triton's knobs and hooks are global to the process

_Stages = dict[str, Callable[..., str]]
Record = TypeVar("Record")
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass_transform()
def record(cls: type[Record]) -> type[Record]:
    """Turn a class into a frozen dataclass for device code. Its fields are device values, records or `gl.constexpr`."""
    fields = cls.__annotations__

    def initialise(self: Record, *values: object, **named: object) -> None:
        for name, value in (dict(zip(fields, values, strict=False)) | named).items():
            setattr(self, name, gl.constexpr(value) if fields[name] is gl.constexpr else value)

    initialise.__dict__["__triton_builtin__"] = True
    setattr(cls, "__init__", initialise)  # noqa: B010 (mypy forbids assigning to a method)
    return cast(type[Record], _aggregate(cls))


def interpreter_only(function: Function) -> Function:
    """Let device code call a Python function, in a branch that only the interpreter takes."""
    function.__dict__["__triton_builtin__"] = True
    return function


@cache
def _source_hash() -> str:
    """Hash every byte of `kernels/`. The kernel version won't do here, as it ignores imports and line numbers."""
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in kernel_sources())).hexdigest()[:16]


class Constants:
    """Base of the frozen dataclasses that a kernel takes as a `gl.constexpr`."""

    @property
    def cache_key(self) -> str:
        # Triton keys its cache on jitted source, so it would miss a change to the plain Python in our properties.
        return f"{self!r}@{_source_hash()}"


def descriptor_type(dtype: str, box: list[int], layout: gl.NVMMASharedLayout) -> str:
    """Return the type of a TMA descriptor, as a kernel's signature spells it."""
    return f"tensordesc<{dtype}{box},{layout!r}>"


def compile_for(
    target: GPUTarget, kernel: triton.JITFunction, signature: Mapping[str, Any], warps: int, **options: Any
) -> CompiledKernel:
    """Compile a kernel, or load it from Triton's cache on disk. This needs no GPU.

    `signature` gives each argument's type, or its value if that is `Constants` or a number. By default the launch is
    cooperative, so the driver refuses a grid whose CTAs can't all be resident. Software pipelining is off, so loads
    stay where the source puts them.
    """
    constants = {name: value for name, value in signature.items() if isinstance(value, Constants | int)}
    types = {name: "constexpr" if name in constants else signature[name] for name in kernel.arg_names}
    aligned = {path: [["tt.divisibility", 16]] for path in _pointer_paths(tuple(types.values()))}
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, types, constants, aligned)
    options = {"num_warps": warps, "num_stages": 1, "launch_cooperative_grid": True} | options
    with _without_range_analysis() if target.backend == "hip" else nullcontext():
        return triton.compile(source, target, options)


def compile_with_tma(
    target: GPUTarget,
    kernel: triton.JITFunction,
    signature: Mapping[str, Any],
    warps: int,
    evict_first: bool = False,
    **options: Any,
) -> CompiledKernel:
    """Compile a Gluon kernel that uses the TMA. At its launch, pass a tuple of descriptors as separate arguments.

    Triton's cache doesn't see `evict_first`, so the `Constants` in `signature` must determine it.
    """
    with editing_ptx(evict_first):
        compiled = compile_for(target, kernel, signature, warps, **options)
    compiled.src.signature = dict(_unpack_descriptors(compiled.src.signature))
    return compiled


@contextmanager
def editing_ptx(evict_first: bool = False) -> Iterator[None]:
    """Add what Triton can't express to the PTX compiled in this context.

    That is relaxed stores, a TMA cache hint, and mbarrier operations that don't synchronise the CTA.

    `.cg` and `.wt` stores are weak, so they would race with the polls that read them. Inline assembly could replace
    them, but `tl.store` also skips the threads that hold only a replica of an element.

    It also clears the register of each predicated load in a reduction across warps. Otherwise the assembler would keep
    that register's old value through the whole loop over steps, and spill it.
    """

    def edit(ptx: str) -> str:
        ptx = ptx.replace("st.global.cg", "st.relaxed.gpu.global").replace("st.global.wt", "st.relaxed.sys.global")
        ptx = _PARTIAL_LOAD.sub(r"mov.\1 \2, 0; \g<0>", ptx)
        ptx = _APART.sub(lambda marked: _warp_by_warp(marked[0]), ptx)
        return _BULK_COPY.sub(rf"\1.L2::cache_hint \2, {_EVICT_FIRST_POLICY};", ptx) if evict_first else ptx

    def hook(_backend: object = None, stages: _Stages | None = None, *_options: object) -> tuple[str, str]:
        if stages is not None:
            make_ptx = stages["ptx"]
            stages["ptx"] = lambda module, metadata: edit(make_ptx(module, metadata))
        return STAGES_HOOK_KEY

    with _global_state_lock, triton.knobs.runtime.scope():
        triton.knobs.runtime.add_stages_inspection_hook = hook
        yield


def _warp_by_warp(ptx: str) -> str:
    """Drop the CTA barrier that Triton puts before each mbarrier operation, and have a thread of each warp arrive."""
    if "$L__BB" in ptx or ptx.count(WARPS_APART) > 1:
        raise RuntimeError(f"the code between {WARPS_APART!r} and {WARPS_TOGETHER!r} must not branch")
    ptx = re.sub(r"bar\.sync\s+0, \d+;", "", ptx)
    return re.sub(r"@%p\d+ (mbarrier\.arrive\S+ [^;]+;)", r"{ .reg .pred p; elect.sync _|p, 0xffffffff; @p \1 }", ptx)


@contextmanager
def _without_range_analysis() -> Iterator[None]:
    """Turn off the two AMD optimisations that use range analysis, which sometimes fails an assertion on our loops."""
    passes = libtriton.amd.passes.ttgpuir
    with _global_state_lock, triton.knobs.amd.scope():
        triton.knobs.amd.use_buffer_ops = False
        fold, passes.add_fold_true_cmpi = passes.add_fold_true_cmpi, lambda _manager: None
        try:
            yield
        finally:
            passes.add_fold_true_cmpi = fold


def _unpack_descriptors(types: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Give each descriptor in a tuple its own entry, because Triton's launcher doesn't look for them in tuples."""
    for name, entry in types.items():
        if isinstance(entry, tuple) and str(entry[0]).startswith("tensordesc"):
            yield from ((f"{name}.{index}", descriptor) for index, descriptor in enumerate(entry))
        else:
            yield name, entry


def _pointer_paths(types: tuple[Any, ...]) -> Iterator[tuple[int, ...]]:
    for index, entry in enumerate(types):
        if isinstance(entry, tuple):
            yield from ((index, *path) for path in _pointer_paths(entry))
        elif entry.startswith("*"):
            yield (index,)
