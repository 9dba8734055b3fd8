"""Runs the padded prefill on a CPU, with its kernels in Triton's interpreter. It needs TRITON_INTERPRET=1 at import."""

import sys

import torch
from torch.nn import functional

from kogtune.engine.reference import delta_ops, deltanet, fused_ops
from kogtune.engine.reference.padded import PaddedPrefill
from kogtune.kernels.releases import cast_interpreted_masks
from tests.engine.reference.pools import check_paged_prefill, load


def flash_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_q, max_k, dropout_p, is_causal, _debug, scale, **window):
    """Stands in for FlashAttention on one sequence, whose last query is aligned with its last key."""
    assert cu_seqlens_q.tolist() == [0, len(q)] == [0, max_q]
    first, keys = cu_seqlens_k.tolist()
    assert first == 0 and keys <= max_k <= len(k)
    age = torch.arange(keys - len(q), keys)[:, None] - torch.arange(keys)
    mask = (age >= 0) & (age <= (keys if is_causal else window["window_size_left"]))
    q, k, v = (it.transpose(0, 1) for it in (q, k[:keys], v[:keys]))
    scores = torch.where(mask, scale * q @ k.repeat_interleave(len(q) // len(k), 0).mT, -torch.inf)
    attended = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return attended.transpose(0, 1), *(scores.logsumexp(2),) * 4


def efficient_attention(q, k, v, _bias, cu_seqlens_q, cu_seqlens_k, max_q, max_k, dropout_p, mask_type, scale):
    assert mask_type == 2 and q.shape[2] == k.shape[2] == v.shape[2]
    attended, *_ = flash_attention(
        q[0], k[0], v[0], cu_seqlens_q, cu_seqlens_k, max_q, max_k, dropout_p, True, False, scale
    )
    return attended[None], attended, attended, attended, max_q, max_k


def check(folder):
    _, model = load(folder, dtype="float32", max_context=70, max_batch=2)
    padded = PaddedPrefill(model, 3)

    def prefill(run):
        padded.inputs.load(run, 3)
        padded.run(3)

    check_paged_prefill(model, prefill, [(62, 65), (68, 70)], tolerance=1e-5)


def check_delta_rule():
    """Take several chunks, whose keys repeat and barely decay. A power series for the inverse would blow up."""
    torch.manual_seed(0)
    queries, keys = functional.normalize(torch.randn(2, 1, 1, 24) + 0.1 * torch.randn(2, 75, 1, 24), dim=-1)
    inputs = queries, keys, torch.randn(75, 2, 40), -0.01 * torch.rand(75, 2), torch.rand(75, 2) ** 0.1
    held = torch.randn(2, 40, 24).repeat(2, 1, 1, 1)
    torch.testing.assert_close(delta_ops.delta_rule(*inputs, held[0]), deltanet.delta_rule(*inputs, held[1]))
    torch.testing.assert_close(*held)


if __name__ == "__main__":
    cast_interpreted_masks()
    torch.library.impl("aten::_flash_attention_forward", "cpu", flash_attention)
    torch.library.impl("aten::_efficient_attention_forward", "cpu", efficient_attention)
    fused_ops._GATHER_CTAS = 2  # so that a CTA takes several blocks
    check_delta_rule()
    for folder in sys.argv[1:]:
        check(folder)
    print(f"checked {len(sys.argv) - 1} models")
