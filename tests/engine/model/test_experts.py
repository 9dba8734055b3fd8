"""Tests of how a config describes a mixture of experts."""

import pytest

from kogtune import KogtuneError
from kogtune.engine.model.families import read_spec
from tests.support.checkpoints import SPARSE

QWEN, GRANITE = SPARSE["qwen3-moe"], SPARSE["granitemoe"]


@pytest.mark.parametrize(
    ("changes", "sparse"),
    [
        ({}, (0, 2, 3)),
        ({"decoder_sparse_step": 2}, (3,)),
        ({"mlp_only_layers": [0, 9]}, (1, 2, 3)),
        ({"decoder_sparse_step": 5}, None),
        ({"num_experts": 0}, None),
    ],
)
def test_qwens_settings_choose_the_sparse_layers(changes, sparse):
    experts = read_spec(QWEN | changes).dims.experts
    assert (experts and experts.layers) == sparse


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (QWEN | {"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size isn't supported"),
        (GRANITE | {"shared_intermediate_size": 64}, "shared_intermediate_size isn't supported"),
        (QWEN | {"model_type": "qwen2_moe"}, "'qwen2_moe' isn't supported"),
        (GRANITE | {"architectures": ["GraniteMoeSharedForCausalLM"]}, "GraniteMoeShared.* isn't supported"),
        (QWEN | {"num_experts_per_tok": 22}, "num_experts_per_tok is 22, but it has 21 experts"),
        (QWEN | {"num_local_experts": 20}, "num_experts and num_local_experts differ"),
        (QWEN | {"mlp_only_layers": [-1]}, "mlp_only_layers"),
        (GRANITE | {"num_local_experts": 0}, "num_local_experts"),
        (GRANITE | {"logits_scaling": 0}, "logits_scaling"),
    ],
)
def test_a_setting_that_cannot_run_is_named(config, message):
    with pytest.raises(KogtuneError, match=message):
        read_spec(config)
