"""The accuracy rule for both monokernels, over model families and configs."""

import pytest
import torch

from kogtune import Engine
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.reference.accuracy import Yardstick
from kogtune.engine.sampling.sampler import Sampler
from tests.support.checkpoints import MODELS, Rule, random_ids

pytestmark = pytest.mark.gpu

FAMILIES = ["llama2", "llama3", "mistral", "qwen2", "qwen3", "tiny", "real"]
LONG = 4300  # long enough for the tags, which count layers, to wrap about 50 times


def vocab(name):
    return 4096 if name == "real" else MODELS[name]["vocab_size"]


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_meet_the_accuracy_rule_and_repeat_exactly(model, backend, name):
    ids = random_ids(LONG, vocab(name))
    engine, rule = Engine(model(name), backend=backend), Rule(model(name), ids, "cuda")
    logits = engine.logits(ids)
    assert engine.backend == backend
    rule.check_logits(logits)
    rule.check_logits(logits, start=4096)
    assert torch.equal(engine.logits(ids), logits)


@pytest.mark.parametrize("name", ["llama3", "qwen3", "ragged"])
def test_float16(model, backend, name):
    folder, ids = model(name, torch.float16), random_ids(300, vocab(name))
    Rule(folder, ids, "cuda").check_logits(Engine(folder, backend=backend).logits(ids))


@pytest.mark.parametrize("name", FAMILIES)
def test_greedy_tokens_after_a_long_prefill(model, backend, name):
    prompt, engine = random_ids(LONG, vocab(name)), Engine(model(name), backend=backend)
    reply = engine.generate(prompt, 100, ignore_end=True).token_ids
    Rule(model(name), prompt + reply, "cuda").check_greedy(prompt, reply)
    assert engine.generate(prompt, 100, ignore_end=True).token_ids == reply


@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_the_kernel_chooses_as_torch_does_among_ids_past_16_bits(model, backend, temperature):
    engine, sampling = Engine(model("ragged"), backend=backend), Sampler(400, temperature, seed=2**63 + 5)
    reply = engine.generate([70000], 400, temperature, sampling.seed).token_ids
    logits = engine.logits([70000, *reply[:-1]])
    assert reply == [sampling.choose(row, position) for position, row in enumerate(logits)]
    assert max(reply) > 65536


def test_the_last_positions_of_a_128k_context(edited, backend):
    """Too long for transformers in fp32, so the logits are compared with the torch reference's."""
    target = resolve(Options(edited("llama3", max_position_embeddings=131072), backend=backend))
    ids, (kernel, weights) = random_ids(131072, 512), target.load()
    kernel.configure(kernel.default_config(target.placement))
    yardstick = Yardstick.measure(target.placement.spec, weights, ids, prefilled=131040)
    assert yardstick.problem(kernel.logits(ids, prefilled=131040)) is None


COMMON_VARIANTS = [
    *({"programs": programs} for programs in (1, 7, 16, 78, 108)),
    {"protocol": "counter"},
    {"protocol": "counter", "programs": 5, "backoff_ns": 32},
    {"backoff_ns": 128, "evict_first": False, "split_positions": 64},
    {"copies": 2, "split_positions": 64},
    {"copies": 2, "protocol": "counter", "programs": 7},
]
PORTABLE_VARIANTS = [
    {"warps": 2, "tile_rows": 4, "tile_width": 128, "tiles_ahead": 4, "keys_per_thread": 8},
    {"warps": 4, "tile_rows": 32, "tile_width": 512, "tiles_ahead": 1, "split_positions": 64},
    {"warps": 16, "tile_rows": 16, "tile_width": 1024, "keys_per_thread": 2, "split_positions": 64},
    {"tile_width": 1024, "tiles_ahead": 3},
    {"tile_width": 256, "tiles_ahead": 4, "double_buffer": True},
    {"tile_width": 4096, "tiles_ahead": 1},
    {"stream_positions": 128, "split_positions": 64, "copies": 2},
    {"stream_positions": 128, "warps": 4, "keys_per_thread": 2},
]
HOPPER_VARIANTS = [
    {"preload": False},
    {"preload": True, "fold": False, "tile_width": 512, "copy_kib": 8, "programs": 50},
    {"warps": 4, "tile_width": 2048, "ring_kib": 208, "copy_kib": 4, "keys_per_thread": 2},
    {
        "warps": 16,
        "tile_width": 1024,
        "ring_kib": 64,
        "copy_kib": 32,
        "in_flight_kib": 64,
        "catch_up_kib": 64,
        "keys_per_thread": 4,
    },
    {"tile_width": 256, "copy_kib": 4, "in_flight_kib": 8},
    {"tile_width": 512, "copy_kib": 8, "ring_kib": 208, "in_flight_kib": 96, "catch_up_kib": 128},
]


@pytest.mark.parametrize("name", ["ragged", "tiny", "wide"])
@pytest.mark.parametrize(
    ("backend", "changes"),
    [pytest.param("hopper", changes, marks=pytest.mark.hopper) for changes in COMMON_VARIANTS + HOPPER_VARIANTS]
    + [("portable", changes) for changes in COMMON_VARIANTS + PORTABLE_VARIANTS],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_every_kind_of_config(model, loaded, name, backend, changes):
    if changes.get("programs", 0) > torch.cuda.get_device_properties().multi_processor_count:
        pytest.skip("this card has fewer SMs")
    kernel, ids = loaded(model(name), backend, **changes), random_ids(300, vocab(name))
    if kernel.config.copies != changes.get("copies", 1):
        pytest.skip("this card doesn't show two chiplets")
    logits = kernel.logits(ids)
    Rule(model(name), ids, "cuda").check_logits(logits)
    assert torch.equal(kernel.logits(ids), logits)
    sampling = Sampler(12, 2.0, seed=1, top_k=30, top_p=0.6)
    reply = list(kernel.decode([1], sampling))
    assert reply == [sampling.choose(row, at) for at, row in enumerate(kernel.logits([1, *reply[:-1]]))]


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("wide", {"copies": 2}),
        ("wide", {"warps": 16, "tile_width": 1024, "keys_per_thread": 4, "programs": 41}),
        ("qwen3", {"warps": 4, "tile_width": 2048, "ring_kib": 208, "copy_kib": 4}),
        ("qwen3", {"tile_width": 256, "copy_kib": 4, "protocol": "counter"}),
        ("mistral", {"copy_kib": 8}),
        ("one-kv-head", {"tile_width": 2048}),
        ("one-kv-head", {"copy_kib": 4, "programs": 16}),
        ("ragged", {"programs": 5}),
        ("tiny", {"tile_width": 256, "copy_kib": 4, "ring_kib": 208}),  # most CTAs have no weights
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_streamed_kv_is_never_read_before_it_is_written(model, loaded, name, changes):
    kernel, ids = loaded(model(name), "hopper", stream_positions=256, **changes), random_ids(1500, vocab(name))
    assert kernel._build.plan.attentions[0].by_group
    [rank], results = kernel._ranks, []
    for garbage in (torch.nan, 1000):
        rank.cache.k.fill_(garbage)
        rank.cache.v.fill_(garbage)
        results.append(kernel.logits(ids))
    Rule(model(name), ids, "cuda").check_logits(results[0], start=256)
    assert torch.equal(*results)
