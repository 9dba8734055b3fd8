"""Holds what differs between the releases of Triton that kogtune supports, 3.6 and 3.9."""

import os
from typing import Any

import triton
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.runtime.interpreter import TensorHandle, interpreter_builder

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))
_IS_3_6 = RELEASE == (3, 6)

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # the default in both, but 3.9 warns that it is to change

STAGES_HOOK_KEY = "", ""  # 3.9 calls a hook on its stages with no arguments, for a cache key and its hash
TALL_INT4_GEMM_SPILLS = not _IS_3_6  # prefill's, with tiles of 128 rows
WIDE_TILES_SPILL_ON = () if _IS_3_6 else ("sm_8",)  # how the names of those architectures start
thread_barrier = gl.thread_barrier if _IS_3_6 else gl.barrier
tma_load = tma.async_copy_global_to_shared if _IS_3_6 else tma.async_load


@builtin
def reinterpret(memory: gl.shared_memory_descriptor, *view: Any, _semantic: Any = None) -> gl.shared_memory_descriptor:
    """View shared memory with another dtype, shape and layout."""
    method = memory._reinterpret if _IS_3_6 else memory.reinterpret
    return method(*view, _semantic=_semantic)


def cast_interpreted_masks() -> None:
    """Make the interpreter's masks boolean. It gives a comparison its operands' dtype, and 3.9 then refuses that."""
    builder = interpreter_builder
    load, store = builder.create_masked_load, builder.create_masked_store
    builder.create_masked_load = lambda pointers, mask, *more: load(pointers, _as_mask(mask), *more)
    builder.create_masked_store = lambda pointers, values, mask, *more: store(pointers, values, _as_mask(mask), *more)


def _as_mask(mask: TensorHandle) -> TensorHandle:
    return TensorHandle(mask.data.astype(bool), gl.int1)
