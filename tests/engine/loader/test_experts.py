"""Tests of loading mixtures of experts from 16-bit checkpoints."""

import pytest
import torch
import transformers

from kogtune.engine.loader import views
from kogtune.engine.loader.checkpoint import Checkpoint
from kogtune.engine.model.families import read_spec
from kogtune.kernels.sharding import ShardingPlan
from tests.support.checkpoints import SPARSE, build


def loaded(folder, ranks=1):
    source = Checkpoint(str(folder))
    source.check(spec := read_spec(source.config))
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
