"""Routes tokens, runs them through their experts, and adds up each token's outputs.

With 16-bit activations on a GPU, Triton kernels do this with no help from the host. A CPU and the fp32 reference loop
over the chosen experts, and convert or dequantise one at a time.
"""

import torch
from torch import Tensor

from kogtune.engine.model.weights import Linear
from kogtune.engine.reference import routing, routing_ops
from kogtune.engine.reference.activation import activate
from kogtune.engine.reference.grouped_gemm import grouped_gemm
from kogtune.engine.reference.linear import architecture, linear, runs_triton
from kogtune.engine.reference.packed_ops import sum_splits
from kogtune.engine.reference.routing import Routes
from kogtune.engine.reference.tiling import choose_grouped_tiling
from kogtune.kernels.dimensions import Experts


def router_scores(x: Tensor, router: Linear) -> Tensor:
    """Return `[tokens, experts]` scores in fp32, because rounding them would make ties. `x` is normed."""
    weight = router.weight
    if x.is_cuda and not torch.version.hip and isinstance(weight, Tensor) and _uses_kernels(x, router):
        scores = torch.mm(x, weight[0].T, out_dtype=torch.float32)
    else:
        scores = linear(x[None].float(), weight, None)[0]
    if router.bias is not None:
        scores += router.bias
    return scores if router.matrix.multiplier == 1 else scores * router.matrix.multiplier


def route(x: Tensor, scores: Tensor, experts: Experts) -> Routes:
    """Choose the experts of the tokens `x`."""
    with torch.cuda.device(x.get_device()):  # Triton launches on the current one; a CPU's -1 changes nothing
        return (routing_ops.route if _uses_kernels(x) else routing.route)(scores, experts)


def mix(x: Tensor, routes: Routes, gate_up: Linear, down: Linear) -> Tensor:
    """Return the weighted sum of each token's experts' outputs. It is `[tokens, hidden]`, like `x`, which is normed."""
    with torch.cuda.device(x.get_device()):
        return (_grouped if _uses_kernels(x, gate_up, down) else _one_by_one)(x, routes, gate_up, down)


def _uses_kernels(x: Tensor, *matrices: Linear) -> bool:
    """Whether the kernels apply. They convert no 16-bit matrix, and tensor cores would round fp32."""
    dtypes = {it.weight.dtype for it in matrices if isinstance(it.weight, Tensor)}
    return runs_triton(x.device) and x.dtype != torch.float32 and dtypes <= {x.dtype}


def _grouped(x: Tensor, routes: Routes, gate_up: Linear, down: Linear) -> Tensor:
    groups, card = routing_ops.group(routes, down.matrix.experts), architecture(x.device)
    first, second = (choose_grouped_tiling(it.matrix, routes.choices.numel(), card) for it in (gate_up, down))
    activations = grouped_gemm(x, gate_up, groups, None, first)
    outputs = grouped_gemm(activations, down, groups, routes.weights.T.contiguous(), second)
    return sum_splits(outputs.view(-1, *x.shape), x.dtype)


def _one_by_one(x: Tensor, routes: Routes, gate_up: Linear, down: Linear) -> Tensor:
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in torch.unique(routes.choices).tolist():
        tokens, places = torch.nonzero(routes.choices == expert, as_tuple=True)
        activations = activate(_multiply(x[None, tokens], gate_up, expert), gate_up.matrix.activation)
        [outputs] = _multiply(activations, down, expert)
        total[tokens] += outputs * routes.weights[tokens, places, None]
    return (total * down.matrix.multiplier).to(x.dtype)


def _multiply(x: Tensor, routed: Linear, expert: int) -> Tensor:
    weight = routed.weight[:, expert] if isinstance(routed.weight, Tensor) else routed.weight.expert(expert)
    return linear(x, weight, None if routed.bias is None else routed.bias[expert])
