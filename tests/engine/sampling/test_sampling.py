"""Temperature, top-k, top-p and min-p.

The torch `Sampler` is checked against transformers, and the kernels are checked against the `Sampler`.
"""

import gc
import json
import math
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kogtune import Engine, KogtuneError
from kogtune.engine.sampling.sampler import Sampler
from tests.support import checkpoints
from tests.support.markers import slow_case

FILTERS = [
    {},
    {"top_k": 20},
    {"top_p": 0.9},
    {"top_p": 0.05},
    {"min_p": 0.3},
    {"top_k": 40, "top_p": 0.8, "min_p": 0.02},
]
EDGES = [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}, {"top_k": 10**12, "top_p": 0.999}]
SPREADS = {"level": 0.0, "flat": 0.3, "peaked": 4.0, "broken": math.nan}


@pytest.fixture(scope="module")
def fixed_logits(tmp_path_factory):
    """`fixed_logits(spread, vocab)` returns a checkpoint whose logits don't depend on its input."""

    @cache
    def folder(spread, vocab):
        config = checkpoints.sized("llama", 16, 16, 2, 2, vocab, num_hidden_layers=1, max_position_embeddings=32768)
        path = checkpoints.build(tmp_path_factory.mktemp(spread), config)
        tensors = load_file(path / "model.safetensors")
        tensors["model.embed_tokens.weight"].fill_(1)
        tensors["model.layers.0.self_attn.o_proj.weight"].zero_()
        tensors["lm_head.weight"] *= SPREADS[spread]
        save_file(tensors, path / "model.safetensors")
        return path

    return folder


def reference(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    scores = logits.double()[None] / temperature
    for warper in (TopKLogitsWarper(top_k or len(logits)), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    return scores[0].softmax(0)


def check_distribution(samples, probabilities):
    """Apply a chi-squared test at p = 0.0001. Tokens are pooled so that each group expects about 20 samples or more."""
    counts = torch.bincount(torch.tensor(samples), minlength=len(probabilities)).double()
    assert counts[probabilities == 0].sum() == 0
    expected, order = (len(samples) * probabilities).sort(descending=True)
    _, groups = ((expected.cumsum(0) - expected) // 20).clamp(max=len(samples) // 20 - 1).unique(return_inverse=True)
    seen, expected = (torch.bincount(groups, values) for values in (counts[order], expected))
    seen, expected = seen[expected > 0], expected[expected > 0]
    if len(expected) > 1:
        statistic = ((seen - expected) ** 2 / expected).sum()
        assert torch.special.gammaincc(torch.tensor(len(expected) - 1) / 2, statistic / 2) > 1e-4


def check_matches_sampler(kernel, filters, steps):
    sampling = Sampler(steps, 0.8, seed=2**63 + 5, **filters)
    logits = kernel.logits([1])[0]
    assert list(kernel.decode([1], sampling)) == [sampling.choose(logits, at) for at in range(steps)], filters


@given(st.integers(0, 999), st.floats(0.05, 5), st.integers(0, 70), st.floats(0.01, 1), st.floats(0, 0.99))
def test_the_sampler_keeps_the_tokens_that_transformers_does(seed, temperature, top_k, top_p, min_p):
    logits = torch.randn(60, generator=torch.manual_seed(seed))
    filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    kept = logits >= Sampler(1, temperature, **filters)._floor(logits)
    assert torch.equal(kept, reference(logits, temperature, **filters) > 0)


@pytest.mark.parametrize("spread", ["flat", "peaked"])
@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_the_samplers_samples_follow_the_reference(spread, filters):
    logits, sampling = SPREADS[spread] * torch.randn(200, generator=torch.manual_seed(0)), Sampler(1, 1.3, **filters)
    check_distribution([sampling.choose(logits, at) for at in range(2000)], reference(logits, 1.3, **filters))


def test_the_distribution_check_fails_for_a_slightly_wrong_temperature():
    logits = torch.randn(200, generator=torch.manual_seed(0))
    with pytest.raises(AssertionError):
        check_distribution([Sampler(1, 1.0).choose(logits, at) for at in range(2000)], reference(logits, 1.3))


@pytest.mark.gpu
@pytest.mark.parametrize("spread", ["flat", "peaked"])
def test_the_kernels_samples_follow_the_reference(fixed_logits, backend, spread):
    engine = Engine(fixed_logits(spread, 150_001), backend=backend)
    logits = engine.logits([1])[0]
    for filters in FILTERS:
        samples = engine.generate([1], 20_000, 1.3, seed=1, **filters).token_ids
        check_distribution(samples, reference(logits, 1.3, **filters))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("spread", "vocab", "ranks", "changes"),
    [
        ("flat", 70_001, 1, {}),
        ("peaked", 70_001, 1, {"copies": 2}),
        ("level", 300, 1, {}),  # all ties, and most CTAs have no logits
        ("flat", 70_001, 1, {"programs": 7, "protocol": "counter"}),
        ("flat", 70_001, 2, {}),
    ],
    ids=str,
)
def test_the_kernels_choose_as_the_sampler_does(fixed_logits, loaded, backend, spread, vocab, ranks, changes):
    kernel = loaded(fixed_logits(spread, vocab), backend, [0] * ranks, **changes)
    for filters in FILTERS + EDGES:
        check_matches_sampler(kernel, filters, 70)


@pytest.mark.parametrize(
    ("spread", "ranks", "changes", "cases"),
    [
        ("flat", 1, {"programs": 2}, [FILTERS[1], FILTERS[2], FILTERS[4]]),
        slow_case("flat", 1, {"programs": 3}, FILTERS[1:] + EDGES),
        ("peaked", 2, {"programs": 1}, FILTERS[-1:]),
        ("level", 1, {"programs": 2, "protocol": "counter"}, FILTERS[-1:]),
    ],
    ids=["each-filter", "edges", "lanes", "ties"],
)
def test_the_interpreted_kernel_chooses_as_the_sampler_does(fixed_logits, loaded, spread, ranks, changes, cases):
    kernel = loaded(fixed_logits(spread, 601), "portable", ["cpu"] * ranks, tile_rows=128, **changes)
    for filters in cases:
        check_matches_sampler(kernel, filters, 2)
    del kernel
    gc.collect()  # ends the CTAs' processes


def test_logits_that_are_not_numbers_still_give_tokens_of_the_vocabulary(fixed_logits, loaded, device):
    for name in ("torch", "portable"):
        kernel = loaded(fixed_logits("broken", 40), name, device)
        assert set(kernel.decode([1], Sampler(2, 1.0, **FILTERS[-1]))) <= set(range(40))


def test_defaults_come_from_the_generation_config(model, edited, warnings):
    folder, plain = edited("tiny"), Engine(model("tiny"), "cpu")
    recommended = {"do_sample": True, "temperature": 3, "top_k": 9, "top_p": 0.7, "min_p": None}
    (folder / "generation_config.json").write_text(json.dumps(recommended), "utf-8-sig")
    engine = Engine(folder, "cpu")

    def tokens(engine, temperature, **filters):
        return engine.generate([1], 30, temperature, seed=1, **filters).token_ids

    assert tokens(engine, None) == tokens(plain, 3, top_k=9, top_p=0.7) != tokens(plain, 3)
    assert tokens(plain, None, top_k=9) == tokens(plain, 1, top_k=9) != tokens(plain, 0, top_k=9)
    assert "change nothing" in warnings()[-1]
    assert tokens(engine, 3, top_k=0, top_p=1) == tokens(plain, 3)
    assert tokens(engine, 0) == tokens(plain, None) == tokens(plain, 3, top_k=1) == tokens(plain, 1e-50, top_p=0.5)

    (folder / "generation_config.json").write_text(json.dumps(recommended | {"top_p": "x", "typical_p": 0.9}))
    assert tokens(Engine(folder, "cpu"), None) == tokens(plain, 3, top_k=9)
    assert all(name in "".join(warnings()) for name in ("top_p in generation_config.json must be", "typical_p"))


def test_each_sampling_flag_of_the_command_changes_the_tokens(edited, kogtune_json):
    folder = edited("talker")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 2}))
    engine = Engine(folder, "cpu")

    def tokens(**options):
        flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
        return kogtune_json("generate", folder, "a", "--raw", "--device", "cpu", "--max-tokens", 8, *flags)["token_ids"]

    usual = {"temperature": 2, "seed": 1}
    sampled = tokens(temperature="auto", seed=1)
    assert sampled == engine.generate("a", 8, **usual).token_ids
    for change in ({"temperature": 0.3}, {"seed": 2}, {"top_k": 3}, {"top_p": 0.01}, {"min_p": 0.7}):
        assert sampled != tokens(**usual | change) == engine.generate("a", 8, **usual | change).token_ids, change


@pytest.mark.parametrize(
    "bad", [{"top_k": 1.5}, {"top_k": -2}, {"top_p": 1.1}, {"top_p": math.nan}, {"min_p": -1}, {"min_p": "1"}], ids=str
)
def test_bad_filters_are_named(model, bad):
    with pytest.raises(KogtuneError, match=f"{next(iter(bad))} must be"):
        Engine(model("tiny"), "cpu").generate([1], **bad)
