"""Runs the kernels of packed_ops.py on a CPU, in Triton's interpreter. It needs TRITON_INTERPRET=1 at import."""

import torch
from triton.runtime import interpreter

from kogtune.engine.reference import linear, packed_ops
from kogtune.engine.reference.tiling import Tiling
from kogtune.kernels.releases import cast_interpreted_masks
from tests.engine.reference.products import check_dequantize, check_linear
from tests.support.quantized import FORMATS

patch_tensor = interpreter._patch_lang_tensor


def patch_tensor_for_loops(tensor, scope):
    """NumPy 2.4 refuses `int` of a one-element array, which is how the interpreter reads a loop's bounds."""
    patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


if __name__ == "__main__":
    cast_interpreted_masks()
    interpreter._patch_lang_tensor = patch_tensor_for_loops
    packed_ops.cuda_capability_geq = lambda _: False  # whatever GPU the host has
    linear.runs_triton = lambda _: True
    for index, held in enumerate([*FORMATS, FORMATS[3].cut(900, 300)]):
        if not held.spare_columns:
            check_dequantize(packed_ops.dequantize, held, torch.float32 if index % 2 else torch.float16)
        tiling = Tiling(128 if index % 2 else 64, 16, 64 if held.kind == "fp8" else 128, 1, splits=1 + index // 2 % 2)
        linear._tiling = lambda *_, tiling=tiling: tiling
        check_linear(held, torch.float16, [17 if index == 0 else 3], 35, 141, lanes=1 + (index in (1, 2)))
    print("checked")
