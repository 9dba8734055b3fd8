"""gpt-oss and Gemma 4: their configs, their checkpoints, and the reference against transformers."""

import pytest
import torch
from safetensors.torch import load_file

from kogtune import Engine, KogtuneError
from kogtune.engine.loader import views
from kogtune.engine.loader.checkpoint import Checkpoint
from kogtune.engine.loader.shapes import SHAPES, Shape
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.model.families import read_spec
from kogtune.engine.parallel.placement import Placement
from kogtune.kernels.formats import MXFP4
from kogtune.kernels.sharding import ShardingPlan
from tests.support import mxfp4
from tests.support.checkpoints import GEMMA, GPT_OSS, build, random_ids, relative_error, transformers_logits
from tests.support.experts import check_accuracy
from tests.support.loaded import loaded_matrices
from tests.support.markers import slow_case
from tests.support.schemes import rewrite

SCALES = "model.layers.1.mlp.experts.down_proj_scales"


def stored_spec(source):
    return source.with_stored_formats(read_spec(source.config))


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("mini-gpt-oss", 1),
        ("mini-gpt-oss", 4),  # the cut divides groups of columns
        ("mini-gpt-oss-bf16", 2),
        ("mini-gemma4", 1),
        ("mini-gemma4-moe", 4),
        *(slow_case(name, ranks) for name in ("gpt-oss", "gemma4", "gemma4-moe") for ranks in (1, 2)),
    ],
)
def test_the_reference_meets_the_accuracy_rule_past_the_window(model, loaded, warnings, name, ranks):
    backend = loaded(model(name), "torch", ["cpu"] * ranks)
    dims = backend.placement.spec.dims
    check_accuracy(
        backend, model(name), random_ids(max(dims.windows) + 24, dims.vocab), prefilled=max(dims.windows) + 3
    )
    assert not warnings()


@pytest.mark.parametrize("name", ["mini-gpt-oss-bf16", "mini-gemma4", "mini-gemma4-moe"])
def test_in_float32_the_logits_are_those_of_transformers(tmp_path, name):
    """The rule's room for bfloat16 could hide a small mistake. A hidden size of 64 has an exact square root."""
    config = (GPT_OSS | GEMMA)[name]
    folder, ids = (
        build(tmp_path, config.get("text_config", config) | {"hidden_size": 64}, torch.float32),
        random_ids(70, 41),
    )
    logits = Engine(folder, "cpu", "torch").logits(ids)
    assert relative_error(logits, transformers_logits(folder, ids, torch.float32)) < 2e-5


@pytest.mark.parametrize("name", ["mini-gpt-oss", "mini-gemma4-moe"])
def test_a_conversation_goes_on_from_the_prefix_cache_past_the_window(model, name):
    talking, fresh = (Engine(model(name), "cpu", dtype="float32", speculate=it) for it in ("ngram", "off"))
    prompt = random_ids(200, 41)
    following = [*prompt, *talking.generate(prompt, 20, ignore_end=True).token_ids, *range(10)]
    reply, expected = (it.generate(following, 20, ignore_end=True) for it in (talking, fresh))
    assert (reply.cached_tokens, expected.cached_tokens) == (len(following) - 11, 0)
    assert reply.token_ids == expected.token_ids


def test_a_pool_with_no_room_for_what_has_left_the_window_gives_the_same_results(model, monkeypatch):
    def results():
        options = Options(model("mini-gemma4"), "cpu", dtype="float32", max_context=1400)
        engine, (backend, _) = Engine(options.model, "cpu", dtype="float32", max_context=1400), resolve(options).load()
        reply = engine.generate(ids, 9, ignore_end=True)
        return backend.placement.pool_pages, reply.token_ids, backend.logits(ids, 1388)

    ids, pool_pages = random_ids(1390, 41), Placement.pool_pages.fget
    whole, reply, logits = results()
    monkeypatch.setattr(Placement, "pool_pages", property(lambda it: pool_pages(it.with_smallest_pools)))
    least, same_reply, same_logits = results()
    assert (least, same_reply) == (whole - 4, reply)
    assert torch.equal(same_logits, logits)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_mxfp4_experts_hold_exactly_what_transformers_dequantises(model, monkeypatch, ranks):
    monkeypatch.setattr(views, "EXPERT_SLAB_VALUES", 7000)
    source = Checkpoint(str(folder := model("mini-gpt-oss")))
    spec, plain = stored_spec(source), load_file(folder / mxfp4.TWIN / "model.safetensors")
    assert {(it.matrix, it.format) for it in spec.dims.packed} == {("expert_gate_up", MXFP4), ("expert_down", MXFP4)}
    matrices, prefix = loaded_matrices(source, spec, ranks), "model.layers.1.mlp.experts."
    gate_up, down = (plain[prefix + name].mT.float() for name in ("gate_up_proj", "down_proj"))
    for name, expected in {"gate": gate_up[:, ::2], "up": gate_up[:, 1::2], "down": down}.items():
        assert torch.equal(
            torch.stack([matrices[f"{prefix}{at}.{name}_proj.weight"] for at in range(len(down))]), expected
        )


@pytest.mark.parametrize(
    ("harm", "error"),
    [
        (lambda tensors: tensors.pop(SCALES), f"lacks the tensor {SCALES}"),
        (lambda tensors: tensors[SCALES][-1, -1].fill_(255), f"{SCALES} has a scale that isn't finite"),
        (lambda tensors: tensors.update({SCALES: tensors[SCALES][1:].clone()}), f"{SCALES} has shape"),
        (lambda tensors: tensors.pop("model.layers.0.self_attn.sinks"), "lacks the tensor .*sinks"),
        (lambda tensors: tensors.pop("model.layers.0.mlp.experts.gate_up_proj_bias"), "lacks .*gate_up_proj_bias"),
    ],
)
def test_a_damaged_tensor_is_named(edited, harm, error):
    with pytest.raises(KogtuneError, match=error):
        Engine(rewrite(edited("mini-gpt-oss"), harm), "cpu")


def test_mxfp4_must_be_declared_and_is_never_requantised(model, edited):
    with pytest.raises(KogtuneError, match=r"_blocks, but its config\.json has no quantization_config"):
        Engine(edited("mini-gpt-oss", quantization_config=...), "cpu")
    with pytest.raises(KogtuneError, match="already quantised to mxfp4"):
        Engine(model("mini-gpt-oss"), "cpu", quantize="int4")


def test_googles_keys_and_those_that_transformers_saves_give_one_spec(model):
    saved = read_spec(Checkpoint(str(model("mini-gemma4"))).config)
    assert saved == read_spec(GEMMA["mini-gemma4"])
    assert [(it.layers, it.kv_heads, it.head_dim) for it in saved.dims.attentions] == [((0,), 2, 8), ((1,), 1, 16)]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input"),
        ({"num_kv_shared_layers": 20}, "num_kv_shared_layers"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"hidden_activation": "silu"}, "hidden_activation"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_scaling"),
        ({"rope_parameters": {"sliding_attention": {}}}, "lacks full_attention"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters"),
        ({"rope_parameters": {"sliding_attention": {}, "full_attention": {"rope_type": "longrope"}}}, "longrope"),
        ({"per_layer_config": {"0": {"head_dim": 128}}}, "per_layer_config"),
        ({"global_head_dim": 384}, "global heads of 384"),
        ({"num_global_key_value_heads": 3}, "3 global KV heads"),
        ({"top_k_experts": None}, "top_k_experts"),
        ({"num_experts": None}, "num_experts"),
        ({"model_type": "gemma4_assistant"}, "gemma4_assistant"),
    ],
)
def test_a_gemma_with_other_maths_is_refused_by_name(change, named):
    with pytest.raises(KogtuneError, match=named):
        read_spec(SHAPES["gemma-4-26b-a4b"] | change)


def test_global_kv_heads_limit_the_ranks():
    dims = read_spec(SHAPES["gemma-4-31b"] | {"num_attention_heads": 48, "num_key_value_heads": 12}).dims
    assert "12 or 4 KV heads don't divide among 3 devices" in ShardingPlan(dims, 3).problem()


@pytest.mark.parametrize("shape", ["gpt-oss-20b", "gpt-oss-120b", "gemma-4-26b-a4b", "gemma-4-31b"])
def test_two_layers_stand_in_for_a_shape_with_each_of_its_matrices_and_windows(shape):
    spec = stored_spec(Shape.named(shape))
    assert {it.format for it in spec.dims.packed} == ({MXFP4} if "gpt" in shape else set())
    assert len(spec.with_layers(2).dims.matrices) == len(spec.dims.matrices)
    assert set(spec.with_layers(2).dims.windows) == set(spec.dims.windows)
    assert spec.with_layers(12).dims.windows.count(0) * spec.dims.layers == 12 * spec.dims.windows.count(0)
