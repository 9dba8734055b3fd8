"""Holds what differs between the releases of Triton that kogtune supports, 3.6 and 3.9."""

from typing import Any

import triton
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))
_IS_3_6 = RELEASE == (3, 6)

thread_barrier = gl.thread_barrier if _IS_3_6 else gl.barrier
tma_load = tma.async_copy_global_to_shared if _IS_3_6 else tma.async_load


@builtin
def reinterpret(memory: gl.shared_memory_descriptor, *view: Any, _semantic: Any = None) -> gl.shared_memory_descriptor:
    """View shared memory with another dtype, shape and layout."""
    method = memory._reinterpret if _IS_3_6 else memory.reinterpret
    return method(*view, _semantic=_semantic)
