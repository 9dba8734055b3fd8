"""Tests of loading mixtures of experts from 16-bit checkpoints."""

import pytest
import torch
import transformers

from kogtune import KogtuneError
from kogtune.engine.loader import views
from kogtune.engine.loader.checkpoint import Checkpoint
from kogtune.engine.loader.rounding import rounded_spec
from kogtune.engine.model.families import read_spec
from kogtune.kernels.sharding import ShardingPlan
from tests.support.checkpoints import SPARSE, build
from tests.support.schemes import rewrite

ONE_EXPERT = "mini-qwen3-moe", "model.layers.1.mlp.experts.3.up_proj.weight"
FUSED = "mini-granitemoe", "model.layers.1.block_sparse_moe.input_linear.weight"


def loaded(folder, ranks=1, quantize=None):
    source = Checkpoint(str(folder))
    source.check(spec := read_spec(source.config))
    spec = rounded_spec(spec, quantize) if quantize else spec
    return source.load_weights(spec, ShardingPlan(spec.dims, ranks), ["cpu"] * ranks)


@pytest.mark.parametrize("original", [True, False], ids=["as released", "as transformers holds it"])
@pytest.mark.parametrize(("name", "ranks"), [("mini-qwen3-moe", 4), ("mini-granitemoe", 1)])
def test_each_rank_has_the_router_and_a_slice_of_every_expert(tmp_path, monkeypatch, caplog, name, ranks, original):
    monkeypatch.setattr(views, "EXPERT_SLAB_VALUES", 2500)
    folder = build(tmp_path, SPARSE[name], save_original_format=original)
    layer = transformers.AutoModelForCausalLM.from_pretrained(folder).model.layers[1]
    router, experts = (layer.mlp.gate, layer.mlp.experts) if "qwen" in name else layer.block_sparse_moe.children()
    linears, ffn = [weights.linears for weights in loaded(folder, ranks)], experts.down_proj.shape[-1]
    for rank in linears:
        assert torch.equal(rank["router", 1].weight[0], router.weight)
        assert torch.equal(rank["router", 1].norm_weight, layer.post_attention_layernorm.weight)
    gate_up = torch.cat([rank["expert_gate_up", 1].weight[0].unflatten(1, (2, -1)) for rank in linears], 2)
    down = torch.cat([rank["expert_down", 1].weight[0] for rank in linears], 2)
    assert torch.equal(gate_up[:, :, :ffn].flatten(1, 2), experts.gate_up_proj)
    assert torch.equal(down[..., :ffn], experts.down_proj)
    assert not gate_up[:, :, ffn:].any() and not down[..., ffn:].any()
    assert "doesn't use" not in caplog.text


@pytest.mark.parametrize(("name", "tensor"), [ONE_EXPERT, FUSED])
def test_a_bad_tensor_of_experts_is_named_as_it_is_stored(edited, monkeypatch, name, tensor):
    monkeypatch.setattr(views, "EXPERT_SLAB_VALUES", 2500)
    folder = edited(name)
    with pytest.raises(KogtuneError, match=f"{tensor} has a weight that isn't finite"):
        loaded(rewrite(folder, lambda tensors: tensors[tensor][-1].fill_(torch.nan)), quantize="fp8")
    with pytest.raises(KogtuneError, match=f"{tensor} has shape"):
        loaded(rewrite(folder, lambda tensors: tensors.update({tensor: tensors[tensor].mT.contiguous()})))
    with pytest.raises(KogtuneError, match=f"lacks the tensor {tensor}"):
        loaded(rewrite(folder, lambda tensors: tensors.pop(tensor)))


@pytest.mark.parametrize("stray", ["gate.e_score_correction_bias", "experts.down_proj_bias"])
def test_a_bias_of_the_router_or_the_experts_is_not_dropped_silently(edited, warnings, stray):
    loaded(rewrite(edited("mini-qwen3-moe"), lambda it: it.update({f"model.layers.1.mlp.{stray}": torch.ones(5)})))
    [warning] = warnings()
    assert stray in warning
