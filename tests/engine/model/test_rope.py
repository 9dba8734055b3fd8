"""Tests of RoPE scaling against transformers, and of the context length that each scaling gives."""

import pytest
import torch

from kogtune import Engine
from kogtune.engine.model.rope import read_rope
from tests.support.checkpoints import LLAMA3_ROPE, YARN_ROPE, random_ids, relative_error, transformers_logits


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_factor": 0.8},
        {"beta_fast": 4, "beta_slow": 0.5},
        {"truncate": False},
        {"mscale": 1.0, "mscale_all_dim": 0.5},
        {"rope_theta": 1e6, "factor": 32.0},
    ],
    ids=str,
)
def test_yarn_options_match_transformers(edited, changes):
    folder, ids = edited("mini-yarn", rope_parameters={"rope_theta": 1e4} | YARN_ROPE | changes), random_ids(100, 96)
    logits = Engine(folder, "cpu", dtype="float32").logits(ids)
    assert relative_error(logits, transformers_logits(folder, ids, torch.float32)) < 2e-5


def test_rope_scaling_added_beside_rope_parameters_keeps_their_theta():
    saved = {"max_position_embeddings": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    whole = saved | {"rope_parameters": YARN_ROPE | {"rope_theta": 1e6}}
    assert read_rope(saved | {"rope_scaling": YARN_ROPE}) == read_rope(whole) != read_rope(saved)


@pytest.mark.parametrize(
    ("stated", "scaling", "context"),
    [
        (4096, {"type": "linear", "factor": 4}, 16384),
        (16384, {"type": "linear", "factor": 4, "original_max_position_embeddings": 4096}, 16384),
        (40960, YARN_ROPE | {"original_max_position_embeddings": 32768}, 131072),
        (32768, {"type": "yarn", "factor": "4"}, 131072),
        (64, LLAMA3_ROPE, 512),
        (131072, LLAMA3_ROPE | {"factor": 32, "original_max_position_embeddings": 8192}, 131072),  # Llama 3.2
    ],
)
def test_the_context_length_follows_from_the_scaling(stated, scaling, context):
    assert read_rope({"max_position_embeddings": stated, "rope_scaling": scaling})[1] == context
