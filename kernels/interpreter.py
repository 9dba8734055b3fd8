"""Runs one CTA of a plain-Triton kernel in Triton's interpreter.

The interpreter's own launcher runs a grid's CTAs one after another, so a wait would never end. Here each CTA has its
own process, and its pointers lead into files that all the processes map.
"""

import mmap
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from kogtune.kernels.compiler import Constants
from kogtune.kernels.releases import cast_interpreted_masks


class SharedAddress(NamedTuple):
    path: str
    offset: int  # bytes


def run_cta(
    kernel: triton.JITFunction, signature: Mapping[str, Any], arguments: tuple[Any, ...], cta: int, ctas: int
) -> None:
    """Run one CTA to its end. Pass pointers as `SharedAddress`es. Afterwards this process can't compile kernels."""
    _take_over_triton()
    mapped: list[mmap.mmap] = []  # the maps must outlive the pointers into them

    def on_device(kind: Any, value: Any) -> Any:
        if isinstance(kind, Constants):
            return value
        if isinstance(kind, tuple):
            fields = map(on_device, kind, value)
            return tuple(fields) if type(kind) is tuple else type(kind)(*fields)
        if isinstance(value, SharedAddress):
            with Path(value.path).open("r+b") as file:
                mapped.append(mmap.mmap(file.fileno(), 0))
            value = np.frombuffer(mapped[-1], np.uint8).ctypes.data + value.offset
        dtype = tl.str_to_ty(kind, None)
        return tl.tensor(TensorHandle(np.array([value or 0], interpreter._get_np_dtype(dtype)), dtype), dtype)

    interpreter.interpreter_builder.set_grid_dim(ctas, 1, 1)
    interpreter.interpreter_builder.set_grid_idx(cta, 0, 0)
    with np.errstate(all="ignore"):  # a GPU overflows silently
        kernel(*map(on_device, (signature[name] for name in kernel.arg_names), arguments))


@cache
def _take_over_triton() -> None:
    """Patch Triton for interpreting, once. Triton itself patches on every call, which would take most of the time."""
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    triton.JITFunction.__call__ = lambda self, *values, **named: _as_python(self.fn)(*map(_plain, values), **named)
    triton.JITFunction.__get__ = lambda self, owner, _type=None: self if owner is None else MethodType(self, owner)
    for record in tl.core.base_value.__subclasses__():
        if hasattr(record, "__triton_aggregate__"):
            record.__setattr__ = _set_field
    tl.tensor.__index__ = lambda self: self.handle.data.item()  # NumPy 2.4 refuses `int` of a one-element array
    tl.condition = lambda condition, **_hints: condition  # otherwise a loop with hints would never end
    interpreter.interpreter_semantic.to_tensor = _assigned
    builder = interpreter.interpreter_builder
    builder.cast_impl, builder.create_dot = _cast, _dot
    builder.create_fmul, builder.create_fsub = partial(_arithmetic, np.multiply), partial(_arithmetic, np.subtract)
    cast_interpreted_masks()
    # These two changes are for speed. A kernel on a GPU isn't checked for overflow either.
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter._get_np_dtype = _by_name(interpreter._get_np_dtype)


def _by_name(convert: Callable[[tl.dtype], Any]) -> Callable[[tl.dtype], Any]:
    """Cache a conversion of dtypes by the dtype's name."""
    known: dict[str, Any] = {}
    return lambda dtype: known.get(dtype.name) or known.setdefault(dtype.name, convert(dtype))


@cache
def _as_python(function: Callable[..., Any]) -> Callable[..., Any]:
    """Rewrite a jitted function as plain Python. Constants are unwrapped, or `CONSTANT - tensor` would be one too."""
    names = function.__globals__
    names.update({name: _plain(value) for name, value in names.items()})
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _set_field(record: object, name: str, value: object) -> None:
    object.__setattr__(record, name, _plain(value))


def _plain(value: object) -> object:
    return value.value if isinstance(value, tl.constexpr) else value


def _assigned(value: Any, check_type: bool = True) -> Any:
    """Make a tensor of every assigned number, as the compiler does. The interpreter misses those in `a, b = 0, 0`."""
    if type(value) is tuple:
        return tuple(_assigned(element, check_type) for element in value)
    return interpreter.TritonSemantic.to_tensor(interpreter.interpreter_semantic, value, check_type)


def _widened(values: TensorHandle) -> TensorHandle:
    return values if values.dtype.scalar == tl.float32 else _cast(values, tl.float32)


def _arithmetic(operation: np.ufunc, left: TensorHandle, right: TensorHandle) -> TensorHandle:
    """Apply an operation to floats. Triton's own would take a bfloat16's bits for an integer."""
    if left.dtype.scalar == tl.bfloat16:
        return _cast(TensorHandle(operation(_widened(left).data, _widened(right).data), tl.float32), tl.bfloat16)
    return TensorHandle(operation(left.data, right.data), left.dtype.scalar)


def _dot(left: TensorHandle, right: TensorHandle, sums: TensorHandle, *_options: object) -> TensorHandle:
    """Multiply 16-bit matrices. Summing in float64 hides BLAS's order of addition, which may differ among columns."""
    product = _widened(left).data.astype(np.float64) @ _widened(right).data.astype(np.float64)
    return TensorHandle(product.astype(np.float32) + sums.data, tl.float32)


def _cast(source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
    """Cast a tensor. Triton's own bfloat16 casts are slow, and truncate where a GPU rounds to the nearest."""
    if (source.dtype.scalar, dtype.scalar) == (tl.bfloat16, tl.float32):
        return TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if (source.dtype.scalar, dtype.scalar) == (tl.float32, tl.bfloat16):
        bits = source.data.view(np.uint32)
        return TensorHandle(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), tl.bfloat16)
    return interpreter.InterpreterBuilder.cast_impl(interpreter.interpreter_builder, source, dtype)
