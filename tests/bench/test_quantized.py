"""What `kogtune bench` and the quality benchmark report for a quantised model."""

import math

import pytest
import torch

from kogtune.bench.trace import weight_bytes
from kogtune.engine.loader.target import Options, resolve
from tests.benchmarks import quality

BRIEFLY = "--device", "cpu", "--prompt-tokens", 2, "--new-tokens", 2, "--runs", 1


def test_bench_counts_codes_and_scales_and_refuses_a_16_bit_baseline(model, kogtune, kogtune_json):
    plain, packed = (kogtune_json("bench", model("llama2"), *BRIEFLY, *flag) for flag in ((), ("--quantize", "int4")))
    assert (plain["quantization"], packed["quantization"]) == (None, "int4-g128-bf16")
    weights = 2 * (4 * 256 * 256 + 3 * 256 * 688)
    padded = weights + 2 * 256 * (768 - 688)
    saved = 2 * weights - padded * (0.5 + 2 / 128)
    assert (
        plain["bytes_per_token"] - packed["bytes_per_token"] == plain["weight_bytes"] - packed["weight_bytes"] == saved
    )
    printed = kogtune("bench", model("llama2"), *BRIEFLY, "--quantize", "int4", "--baseline").stdout
    assert "int4-g128-bf16, with the rest in bfloat16" in printed
    assert "transformers would run 16-bit weights, not int4-g128-bf16" in printed


def test_the_trace_counts_each_phases_packed_bytes():
    read = weight_bytes(resolve(Options("shape:qwen3-8b", "cpu", quantize="int4"), check_memory=False).placement)
    assert list(read) == ["qkv", "out", "gate and up", "down", "head", "all"]
    assert read["down"] == 36 * 4096 * (12288 // 2 + 2 * 12288 // 128)
    assert read["head"] == 2 * (151936 + 1) * 4096


def test_the_quality_benchmark_scores_the_next_token():
    def sure_of_the_next(token_ids):
        return math.log(9) * torch.eye(10)[[token + 1 for token in token_ids]]

    losses, top_tokens = quality.score(sure_of_the_next, quality.spread_windows(list(range(10)), 2, 4))
    assert losses.mean().exp() == pytest.approx(2)
    assert top_tokens.tolist() == [[1, 2, 3], [6, 7, 8]]
    with pytest.raises(ValueError, match="too few for 3 windows of 4"):
        quality.spread_windows(list(range(10)), 3, 4)


def test_the_quality_benchmarks_reference_has_the_engines_rounded_weights(model):
    def logits(load, quantize):
        return load(Options(model("llama2"), "cpu", max_context=9, quantize=quantize))(list(range(8)))

    plain, reference = (logits(quality.reference_logits, quantize) for quantize in (None, "int4"))
    assert (logits(quality.decode_logits, "int4") - reference).norm() < (plain - reference).norm() / 5
