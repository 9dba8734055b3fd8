"""Runs the experts' kernels on a CPU, in Triton's interpreter. It needs TRITON_INTERPRET=1 at import."""

import torch
from triton.runtime import interpreter

from kogtune.engine.reference import experts, packed_ops, routing_ops
from kogtune.kernels.releases import cast_interpreted_masks
from tests.engine.reference.interpreted_linear import patch_tensor_for_loops
from tests.engine.reference.mixtures import check_mix, check_routing
from tests.support.quantized import FORMATS

if __name__ == "__main__":
    cast_interpreted_masks()
    interpreter._patch_lang_tensor = patch_tensor_for_loops
    packed_ops.cuda_capability_geq = lambda _: False  # whatever GPU the host has
    experts.runs_triton, experts.architecture = lambda _: True, lambda _: "sm_90"
    routing_ops._GROUP_BLOCK = 8  # so that a CTA takes several blocks
    check_routing(11, 3, 10)
    check_routing(4, 4, 4)
    check_mix(None, torch.float16, [17], count=7, top_k=2, ffn=35)  # expert 1 has two tiles of tokens
    for held in [*FORMATS, FORMATS[3].cut(900, 300)]:
        check_mix(held, torch.float16, [2], count=4, top_k=2, hidden=141 if held.reordered else 45, ffn=67)
    print("checked")
