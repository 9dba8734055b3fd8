"""Quantised checkpoints on the monokernels, held to the accuracy rule against outside oracles."""

import pytest
import torch

from tests.support.checkpoints import random_ids
from tests.support.schemes import NAMES

# Each case compiles a kernel, so the schemes take turns with the two batch sizes.
ON_A_GPU = [
    ("qwen-fp8", 1),
    ("ct-fp8-channel", 8),
    ("ct-fp8-block", 1),
    ("ct-int4-g128", 8),
    ("ct-int4-row", 1),
    ("ct-int4-row-zeros", 8),
    ("ct-mixed", 1),
    ("awq-g64", 8),
    ("gptq-desc-act", 1),
    ("gptq-v2-g32", 8),
    ("gptqmodel-v1-desc-act", 8),
    ("rounded-int4", 1),
]
# Their cuts leave smaller groups, padded groups, and scattered groups.
ON_TWO_RANKS = [("awq-g128", 1), ("qwen-fp8", 8), ("ct-int4-actorder", 1)]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "max_batch"), [(name, (1, 8)[place % 2]) for place, name in enumerate(NAMES)])
def test_the_portable_kernel_in_the_interpreter(quantized, name, max_batch):
    checkpoint, ids = quantized(name), random_ids(3, 32)
    engine = checkpoint.engine(device="cpu", backend="portable", max_batch=max_batch)
    checkpoint.rule(ids).check_logits(engine.logits(ids))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "max_batch", "ranks"), [*((*case, 1) for case in ON_A_GPU), *((*case, 2) for case in ON_TWO_RANKS)]
)
def test_logits_and_greedy_tokens_on_a_gpu(quantized, backend, name, max_batch, ranks):
    checkpoint, prompt = quantized(name), random_ids(200, 32)
    engine = checkpoint.engine(backend=backend, devices=[0] * ranks, max_batch=max_batch)
    reply = engine.generate(prompt, 40, ignore_end=True).token_ids
    rule, logits = checkpoint.rule(prompt + reply, "cuda"), engine.logits(prompt + reply)
    rule.check_logits(logits)
    rule.check_greedy(prompt, reply)
    assert torch.equal(engine.logits(prompt + reply), logits)
