"""Lanes as separate launches: side by side on one GPU, and on several if the host has them."""

from dataclasses import replace

import pytest
import torch

from kogtune import Engine, KogtuneError
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.parallel.placement import Rehearsal
from kogtune.engine.reference.accuracy import Yardstick
from kogtune.engine.sampling.sampler import Sampler
from tests.support import laneformers
from tests.support.checkpoints import DIVISIBLE, random_ids, relative_error
from tests.support.rules import rule_for

pytestmark = pytest.mark.gpu

SOAK = 10_240


@pytest.fixture(params=["one card", "a card each"])
def spread(request):
    """`spread(count)` returns a device for each rank."""

    def devices(count):
        if request.param == "one card":
            return [0] * count
        if not 1 < count <= torch.cuda.device_count():
            pytest.skip(f"needs {max(count, 2)} GPUs")
        return list(range(count))

    return devices


def replace_launch(monkeypatch, kernel, rank, launch):
    launches = list(kernel._launcher._kernels[kernel._build])
    launches[rank] = launch
    monkeypatch.setitem(kernel._launcher._kernels, kernel._build, launches)


def slow_down(monkeypatch, kernel, rank):
    """Make that rank sleep after each failed poll, for as long as several phases take."""
    slow = replace(kernel._build, config=replace(kernel.config, backoff_ns=8000))
    with torch.cuda.device(kernel._ranks[rank].device):
        replace_launch(monkeypatch, kernel, rank, slow.compile()[slow.plan.grid_size, 1, 1])


def test_the_laneformer_sample_matches(model, backend, spread):
    rule = rule_for(model("lanes-sample"), laneformers.SAMPLE_TOKENS)
    rule.exact = laneformers.SAMPLE_LOGITS
    for ranks in (2, 4, 1):
        engine = Engine(model("lanes-sample"), backend=backend, devices=spread(ranks) if ranks > 1 else [0])
        rule.check_logits(engine.logits(laneformers.SAMPLE_TOKENS))


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("name", ["split-qwen2", "lanes-eight"])
def test_lanes_match_one_launch_and_repeat_exactly_though_one_is_slow(
    model, loaded, monkeypatch, backend, spread, name, ranks
):
    kernel, ids = loaded(model(name), backend, spread(ranks)), random_ids(SOAK, 500)
    logits, rule = kernel.logits(ids), rule_for(model(name), ids, "cuda")
    rule.check_logits(logits)
    rule.check_logits(logits, start=10_000)
    alone = loaded(model(name), backend).logits(ids)
    assert relative_error(logits, alone) <= 1.1 * relative_error(rule.rough, rule.exact)
    assert torch.equal(kernel.logits(ids), logits)
    reply = list(kernel.decode([1, 2], Sampler(600, 1.0)))
    slow_down(monkeypatch, kernel, ranks - 1)
    assert torch.equal(kernel.logits(ids), logits)
    assert list(kernel.decode([1, 2], Sampler(600, 1.0))) == reply


@pytest.mark.parametrize(
    ("name", "ranks", "changes"),
    [
        *((name, 2, {}) for name in DIVISIBLE),
        ("llama3", 3, {}),
        ("split-llama", 8, {"collective": "two-shot"}),
        ("split-qwen3", 4, {"collective": "two-shot", "programs": 3, "protocol": "counter"}),
        ("split-mistral", 4, {"copies": 2, "split_positions": 64}),
        ("wide", 2, {"programs": 2}),
        *((f"lanes-eight-{name}", ranks, {}) for name in laneformers.VARIANTS for ranks in (1, 4)),
        ("lanes-eight", 1, {"copies": 2, "grouped": True, "split_positions": 64}),
        ("lanes-eight-early", 2, {"protocol": "counter", "programs": 1}),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else None,
)
def test_every_family_and_collective_after_a_sharded_prefill(model, loaded, backend, spread, name, ranks, changes):
    kernel, prompt = loaded(model(name), backend, spread(ranks), **changes), random_ids(1100, 37)
    reply = list(kernel.decode(prompt, Sampler(60)))
    rule = rule_for(model(name), prompt + reply, "cuda")
    rule.check_greedy(prompt, reply)
    rule.check_logits(kernel.logits(prompt + reply))


def test_sampling_over_a_split_vocabulary_chooses_as_torch_does(model, backend, spread):
    engine, sampling = Engine(model("split-mistral"), backend=backend, devices=spread(2)), Sampler(300, 0.8, seed=7)
    reply = engine.generate([70000], 300, sampling.temperature, sampling.seed).token_ids
    logits = engine.logits([70000, *reply[:-1]])
    assert reply == [sampling.choose(row, position) for position, row in enumerate(logits)]
    assert min(reply) < 35000 < max(reply)


@pytest.mark.parametrize(("name", "dead"), [("split-llama", 0), ("lanes-eight", 1)])
def test_a_dead_lane_ends_them_all_and_the_next_request_works(model, loaded, monkeypatch, backend, spread, name, dead):
    kernel = loaded(model(name), backend, spread(2))
    expected = list(kernel.decode([1, 2], Sampler(20)))
    with monkeypatch.context() as patch:
        patch.setattr(kernel, "_timeout_ms", 300)
        replace_launch(patch, kernel, dead, lambda *arguments, stream: None)
        with pytest.raises(KogtuneError, match=f"gave up in rank {1 - dead} of 2"):
            next(kernel.decode([1, 2], Sampler(5000)))
    assert list(kernel.decode([1, 2], Sampler(20))) == expected


def test_cancelling_ends_every_lane(model, backend, spread):
    engine = Engine(model("split-qwen2"), backend=backend, devices=spread(2))
    expected = engine.generate([1, 2, 3], 20).token_ids
    with engine.stream([1, 2, 3], 16000) as stream:
        next(stream)
    assert engine._core.backend._launcher.has_ended()
    assert engine._core.backend._mailbox.chosen[511, 0] == -1  # the last step of its first launch
    assert engine.generate([1, 2, 3], 20).token_ids == expected


@pytest.mark.parametrize(("name", "gpus"), [("lanes-eight", 8), ("lanes-eight-early", 4), ("split-llama", 8)])
def test_a_rehearsal_does_the_first_ranks_real_work(model, backend, name, gpus):
    target, ids = resolve(Options(model(name), backend=backend, rehearsal=Rehearsal(gpus, 2.0))), random_ids(80, 64)
    kernel, weights = target.load()
    kernel.configure(kernel.default_config(target.placement))
    assert Yardstick.measure(target.placement.spec, weights, ids, 40).problem(kernel.logits(ids, 40)) is None


def test_tuning_lanes_stores_the_placement_with_the_config(model, kogtune_json, spread):
    devices = spread(2)
    placed = model("split-qwen3"), "--devices", ",".join(map(str, devices))
    tuned = kogtune_json("tune", *placed, "--trials", 2)
    assert tuned["new_trials"] == {"ok": 2}
    bench = kogtune_json("bench", *placed, "--runs", 1)
    assert (bench["config_source"], bench["config"]) == ("tuned", tuned["config"])
    assert bench["devices"] == tuned["devices"] == [f"cuda:{index}" for index in devices]
    assert kogtune_json("lookup", placed[0])["source"] == "default"
