"""Tests of tensor parallelism in the torch backend, whose model also runs every backend's prefill."""

from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kogtune import Engine, KogtuneError
from kogtune.engine.loader import shapes
from kogtune.engine.loader.slices import weight_slices
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.model.spec import ModelSpec, Rope
from kogtune.engine.model.weights import Weights
from kogtune.engine.parallel.devices import find_devices
from kogtune.kernels.sharding import ShardingPlan
from tests.support.builds import dimensions
from tests.support.checkpoints import DIVISIBLE, Rule, random_ids, relative_error, transformers_logits

KEYS_AND_VALUES = "k_proj.weight", "v_proj.weight"


@pytest.mark.parametrize(("name", "ranks"), [*zip(DIVISIBLE, (8, 2, 4, 8), strict=True), ("llama3", 3), ("qwen3", 4)])
def test_every_family_matches_transformers(model, device, name, ranks):
    ids = random_ids(24, 509)
    engine = Engine(model(name), dtype="float32", devices=[device] * ranks)
    assert relative_error(engine.logits(ids), transformers_logits(model(name), ids, torch.float32)) < 2e-5
    assert len(engine.devices) == ranks
    reply = Engine(model(name), backend="torch", devices=[device] * ranks).generate(ids, 4).token_ids
    Rule(model(name), ids + reply).check_greedy(ids, reply)


def test_each_rank_loads_only_its_share_of_the_weights(model):
    def held(ranks):
        _, weights = resolve(Options(model("split-qwen2"), devices=["cpu"] * ranks)).load()
        return [sum(weight_slice.view.numel() for weight_slice in weight_slices(rank)) for rank in weights]

    [whole] = held(1)
    assert all(whole / 4.1 < size < whole / 3.9 for size in held(4))


@pytest.mark.parametrize("name", ["laneformer-2b", "laneformer-2b-blocking"])
def test_a_shape_is_the_same_model_on_any_number_of_ranks(monkeypatch, name):
    smaller = {"hidden_size": 256, "intermediate_size": 128, "vocab_size": 100}
    monkeypatch.setitem(shapes.SHAPES, name, shapes.SHAPES[name] | smaller)
    one, four = (Engine(f"shape:{name}", dtype="float32", devices=["cpu"] * count).logits([1, 99]) for count in (1, 4))
    assert relative_error(four, one) < 2e-5


@settings(max_examples=30)
@given(dimensions(), st.integers(1, 8), st.booleans())
def test_the_ranks_take_each_element_of_a_matrix_once_unless_they_share_it(dims, ranks, tied):
    ranks = max(count for count in range(1, ranks + 1) if not ShardingPlan(dims, count).problem())
    spec, taken, sizes = ModelSpec(dims, Rope(1e4), 1e-5, tied, 8, "bfloat16"), Counter(), {}
    for rank in range(ranks):
        for weight_slice in weight_slices(Weights.allocate(spec, ShardingPlan(dims, ranks), rank, "meta")):
            stored = torch.empty(weight_slice.shape, device="meta")
            assert stored[weight_slice.index].shape == weight_slice.view.shape
            taken[weight_slice.name] += weight_slice.view.numel()
            kv_copies = max(1, ranks // dims.kv_heads) if weight_slice.name.endswith(KEYS_AND_VALUES) else 1
            sizes[weight_slice.name] = stored.numel() * (ranks if "norm" in weight_slice.name else kv_copies)
    assert taken == sizes


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("llama3", ["--devices", "cpu,cpu"], "3 KV heads don't divide among 2 devices; use one of these counts: 1, 3"),
        ("lanes-sample", ["--devices", "cpu,cpu,cpu"], "4 lanes don't divide among 3 devices"),
        ("llama3", ["--devices", "cpu,,cpu"], "'' is not a device"),
        ("llama3", ["--devices", "cpu,99"], "there is no device 99"),
        ("llama3", ["--devices", ",".join(9 * ["cpu"])], "1 to 8 devices"),
        ("llama3", ["--devices", "cpu", "--device", "cpu"], "leave one out"),
        ("llama3", ["--devices", "cpu", "--rehearse-lanes", 3], "leave one out"),
        ("llama3", ["--device", "cpu", "--rehearse-lanes", 3], "a rehearsal takes a GPU"),
        ("llama3", ["--backend", "torch", "--rehearse-lanes", 3], "only a monokernel can rehearse"),
        ("llama3", ["--rehearse-lanes", 9], "at most 8 devices"),
    ],
)
def test_an_impossible_placement_is_refused(model, refused, name, arguments, cause):
    assert cause in refused("bench", model(name), *arguments)


@pytest.mark.parametrize("devices", [[], 2, {0, 1}, [None], [[0]], b"0,1"])
def test_devices_of_the_wrong_type_are_refused(model, devices):
    with pytest.raises(KogtuneError, match="device"):
        Engine(model("tiny"), devices=devices)


@pytest.mark.parametrize(
    "arguments", [["--link-us", 2], *(["--rehearse-lanes", 2, "--link-us", it] for it in ("nan", -1))]
)
def test_link_us_needs_a_rehearsal_and_a_valid_number(kogtune, arguments):
    result = kogtune("bench", "shape:laneformer-2b", *arguments)
    assert (result.exit_code, "--link-us" in result.stderr) == (2, True)


@given(st.lists(st.sampled_from(["cpu", " cpu ", "", "cuda:", "-1", "9" * 5000, "auto"]) | st.text(max_size=4)))
def test_any_list_of_names_is_refused_or_gives_a_device_for_each(names):
    text = ",".join(names)
    try:
        assert len(find_devices(text)) == text.count(",") + 1 <= 8
    except KogtuneError as error:
        assert "device" in str(error)


def test_a_rehearsal_cannot_be_compared_with_a_baseline(kogtune):
    assert "projection" in kogtune("bench", "shape:qwen3-8b", "--rehearse-lanes", 2, "--baseline").stderr


def test_a_rehearsal_is_labelled_a_projection(model, kogtune):
    placed = model("lanes-mini-own-head"), "--device", "cpu", "--backend", "portable", "--rehearse-lanes", 2
    printed = kogtune("bench", *placed, "--link-us", 2.5, "--new-tokens", 2, "--runs", 1).stdout
    labels = [line.split()[0] for line in printed.splitlines()]
    assert "a projection for 2 GPUs with links of 2.5 us" in printed
    assert ("Projected" in labels, "Speed" in labels, "First" in labels) == (True, False, False)


def test_a_tuning_for_two_ranks_is_not_used_for_one(model, kogtune_json):
    placed = model("mini-split"), "--devices", "cpu, cpu"
    tuned = kogtune_json("tune", *placed, "--trials", 1)
    assert (tuned["devices"], tuned["projection"]) == (["cpu", "cpu"], False)
    assert kogtune_json("lookup", *placed)["source"] == "tuned"
    assert kogtune_json("lookup", placed[0], "--device", "cpu")["source"] == "default"
