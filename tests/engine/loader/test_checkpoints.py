"""Tests of loading checkpoints with real-world quirks, and of refusing those that can't run."""

import json
import shutil

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from kogtune import Engine, KogtuneError
from kogtune.engine.loader import target
from kogtune.engine.loader.checkpoint import Checkpoint
from kogtune.engine.loader.shapes import SHAPES
from kogtune.engine.model.families import read_spec
from tests.support import checkpoints
from tests.support.checkpoints import LLAMA3_ROPE, MODELS, relative_error, transformers_logits

IDS = [3, 1, 4, 1, 5, 9, 2, 6]


def logits(folder, **options):
    return Engine(folder, "cpu", **options).logits(IDS)


def rewrite_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    return folder


def test_a_sharded_checkpoint_loads_and_a_damaged_or_missing_shard_is_named(model, tmp_path):
    folder = checkpoints.build(tmp_path / "sharded", MODELS["llama2"], max_shard_size="1MB")
    assert torch.equal(logits(folder), logits(model("llama2")))
    shard = sorted(folder.glob("model-*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(KogtuneError, match=f"can't read {shard.name}"):
        logits(folder)
    shard.unlink()
    with pytest.raises(KogtuneError, match=f"lacks the shard {shard.name}"):
        logits(folder)


def test_the_index_decides_which_shard_a_tensor_is_read_from(model, tmp_path, warnings):
    folder = checkpoints.build(tmp_path / "sharded", MODELS["llama2"], max_shard_size="1MB")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    stale, homes = {"model.norm.weight": torch.zeros(256)}, index["weight_map"]
    for shard in set(homes.values()) - {homes["model.norm.weight"]}:
        save_file({name: it.clone() for name, it in load_file(folder / shard).items()} | stale, tmp_path / "new")
        (tmp_path / "new").replace(folder / shard)
    save_file(stale, folder / "model.safetensors")
    assert torch.equal(logits(folder), logits(model("llama2")))
    assert "Ignoring model.safetensors" in warnings()[0]

    homes["lm_head.weight"] = next(shard for shard in homes.values() if shard != homes["lm_head.weight"])
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(KogtuneError, match=r"puts lm_head\.weight in model-.*, which lacks it"):
        logits(folder)


def test_an_index_left_from_an_earlier_save_is_ignored(model, edited):
    folder = edited("tiny")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "gone.safetensors"}}')
    assert torch.equal(logits(folder), logits(model("tiny")))


def test_loosely_typed_config_values_are_converted(model, edited):
    loose = {"num_hidden_layers": 2.0, "hidden_size": "32", "rms_norm_eps": "1e-6", "attention_bias": "false"}
    assert torch.equal(logits(edited("tiny", **loose, tie_word_embeddings="False")), logits(model("tiny")))


def test_generation_config_values_are_converted_or_ignored_with_a_warning(edited, warnings):
    def source(**settings):
        ((folder := edited("tiny")) / "generation_config.json").write_text(json.dumps(settings))
        return Checkpoint(str(folder))

    loose = source(do_sample="true", temperature="0.5", top_k=7.0, eos_token_id=["7", 8.0])
    assert (loose.sampling_defaults.temperature, loose.sampling_defaults.top_k, loose.end_tokens) == (0.5, 7, {7, 8})
    assert (source(do_sample="false", temperature=0.5).sampling_defaults.temperature, warnings()) == (0, [])
    assert source(eos_token_id=["</s>", 9]).end_tokens == {9}
    assert "eos_token_id in generation_config.json must be a token id, not '</s>'" in warnings()[0]


def test_a_key_with_two_different_values_is_refused(edited, refused):
    path = edited("tiny") / "config.json"
    path.write_text('{"hidden_size": 64, ' + path.read_text()[1:])
    assert "two values for hidden_size" in refused("bench", path.parent)


def test_a_dtype_of_auto_is_read_from_the_weights(model, tmp_path):
    folder = shutil.copytree(model("tiny", torch.float16), tmp_path / "auto")
    config = json.loads((folder / "config.json").read_text()) | {"dtype": None, "torch_dtype": "auto"}
    (folder / "config.json").write_text(json.dumps(config))
    assert target.resolve(target.Options(folder, "cpu")).placement.spec.dtype == "float16"


def test_ministral_with_mixed_sliding_and_full_layers_matches_transformers(tmp_path):
    layers = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
    folder = checkpoints.build(tmp_path / "ministral", checkpoints.sized("ministral", 32, 48, 2, 1, **layers))
    assert relative_error(logits(folder, dtype="float32"), transformers_logits(folder, IDS, torch.float32)) < 2e-5


@pytest.mark.parametrize("type_key", ["rope_type", "type"])
def test_older_config_keys_for_rope_and_dtype_are_read(model, edited, type_key):
    scaling = {type_key if key == "rope_type" else key: value for key, value in LLAMA3_ROPE.items()}
    theta = int(scaling.pop("rope_theta"))
    old = edited(
        "llama3", rope_parameters=..., rope_scaling=scaling, rope_theta=theta, dtype=..., torch_dtype="bfloat16"
    )
    assert torch.equal(logits(old), logits(model("llama3")))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(model, edited, encoding):
    path = edited("tiny") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert torch.equal(logits(path.parent), logits(model("tiny")))


def test_a_tied_embedding_saved_as_the_lm_head_loads_despite_leftover_buffers(model, edited):
    def change(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(64)

    assert torch.equal(logits(rewrite_tensors(edited("qwen3"), change)), logits(model("qwen3")))


def test_a_separate_lm_head_overrides_a_config_that_says_tied(edited):
    folder = edited("llama2", tie_word_embeddings=True)
    assert relative_error(logits(folder, dtype="float32"), transformers_logits(folder, IDS, torch.float32)) < 2e-5


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gemma2"}, "architecture 'gemma2' isn't supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq'"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 4.0}}, "'longrope'"),
        ({"rope_scaling": {"factor": 4.0}}, "no rope_type"),
        ({"rope_theta": 5e5}, "rope_theta is 500000.0 in the top level and 10000.0 in rope_parameters"),
        ({"num_hidden_layers": 2.5}, "num_hidden_layers in config.json must be a whole number"),
        ({"num_hidden_layers": True}, "num_hidden_layers in config.json must be a whole number"),
        ({"tie_word_embeddings": "perhaps"}, "tie_word_embeddings in config.json must be true or false"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"hidden_size": ...}, "hidden_size"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ({"intermediate_size": 64}, "config.json implies [64, 32]"),
        ({"vocab_size": 2**24, "hidden_size": 2**20}, "GiB free"),
    ],
)
def test_refusals_name_their_cause(edited, refused, changes, cause):
    assert cause in refused("bench", edited("tiny", **changes))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(32, dtype=torch.int8)}), "quantisation"),
    ],
)
def test_a_missing_or_quantised_tensor_is_refused(edited, refused, change, cause):
    assert cause in refused("tune", rewrite_tensors(edited("tiny"), change))


def test_a_name_that_is_not_a_checkpoint_is_refused(edited, refused, tmp_path):
    folder = edited("tiny")
    assert "name the folder" in refused("bench", folder / "config.json")
    assert "not a folder" in refused("bench", tmp_path / "absent")
    assert "not a folder" in refused("bench", "~nobody-at-all/model")
    assert "not a folder" in refused("bench", "a prompt in the model's place " * 20)
    assert "no config.json" in refused("bench", tmp_path)
    assert "choose from smollm2-135m" in refused("bench", "shape:gpt")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "only safetensors" in refused("bench", folder)
    (folder / "config.json").write_text("{,")
    assert "as JSON" in refused("bench", folder)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["word " * 40, "--raw", "--max-context", 32], "41 tokens"),
        (["x" * 1_000_000], "1,000,004 characters"),
        (["\udcff"], "not valid Unicode"),
        (["", "--raw"], "empty"),
        (["hi", "--max-tokens", 0], "max_tokens"),
        (["hi", "--temperature", "nan"], "temperature"),
        (["hi", "--device", "cuda:99"], "no device cuda:99"),
        (["hi", "--device", "cpu", "--backend", "hopper"], "needs an H100"),
        (["hi", "--dtype", "int8"], "'int8'"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(refused, arguments, cause):
    assert cause in refused("generate", checkpoints.smollm2_folder(), *arguments)


def test_a_default_context_is_cut_to_fit_memory_and_an_explicit_one_is_refused(monkeypatch):
    monkeypatch.setattr(target, "free_bytes", lambda device: 5 << 30)
    assert 20_000 < target.resolve(target.Options("shape:llama-3.2-1b")).placement.max_context < 60_000
    with pytest.raises(KogtuneError, match="lower --max-context"):
        target.resolve(target.Options("shape:llama-3.2-1b", max_context=100_000))
    with pytest.raises(KogtuneError, match=r"needs 16\.\d GiB .* 5\.0 GiB free"):
        Engine("shape:qwen3-8b")


def test_a_folder_with_awkward_characters_in_its_name_loads(model, tmp_path):
    folder = shutil.copytree(model("tiny"), tmp_path / "it's [a] 모델 *")
    assert torch.equal(logits(folder), logits(model("tiny")))


@pytest.mark.parametrize(
    ("shape", "billions"),
    list(
        zip(
            SHAPES,
            [
                *(0.135, 0.596, 1.236, 1.721, 2.320, 2.320, 8.030, 8.191, 32.762, 30.532, 0.752, 26.896, 34.661),
                *(20.915, 116.829, 25.233, 30.697),
            ],
            strict=True,
        )
    ),
)
def test_shapes_have_the_parameter_counts_of_their_real_models(shape, billions):
    assert round(read_spec(SHAPES[shape]).parameters / 1e9, 3) == billions


def test_a_shape_shares_its_real_models_key():
    assert read_spec(Checkpoint(checkpoints.smollm2_folder()).config).key == read_spec(SHAPES["smollm2-135m"]).key


OPTIONAL = {
    "num_key_value_heads": st.sampled_from([8, 32]),
    "head_dim": st.just(16),
    "max_position_embeddings": st.just(512),
    "rms_norm_eps": st.just(1e-5),
    "rope_theta": st.just(5e5),
    "sliding_window": st.sampled_from([None, 7]),
    "use_sliding_window": st.booleans(),
    "max_window_layers": st.integers(0, 4),
    "tie_word_embeddings": st.booleans(),
    "attention_bias": st.booleans(),
    "mlp_bias": st.booleans(),
}
REQUIRED = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 32,
    "num_hidden_layers": 3,
    "vocab_size": 9,
}


@given(st.sampled_from(["llama", "mistral", "qwen2", "qwen3"]), st.fixed_dictionaries({}, optional=OPTIONAL))
def test_configs_are_read_as_transformers_reads_them(family, keys):
    spec, theirs = (
        read_spec({"model_type": family, **REQUIRED, **keys}),
        transformers.AutoConfig.for_model(family, **REQUIRED, **keys),
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    assert spec.parameters == model.num_parameters()
    assert (spec.context, spec.norm_eps) == (theirs.max_position_embeddings, theirs.rms_norm_eps)
    assert spec.rope.theta == theirs.rope_parameters["rope_theta"]
    everywhere = theirs.sliding_window if family == "mistral" else None
    windows = [getattr(layer.self_attn, "sliding_window", everywhere) or 0 for layer in model.model.layers]
    assert list(spec.dims.windows) == windows


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "factor"]), inner),
    max_leaves=3,
)
KEYS = [
    *OPTIONAL,
    *REQUIRED,
    "model_type",
    "architectures",
    "dtype",
    "layer_types",
    "rope_scaling",
]


@given(st.dictionaries(st.sampled_from(KEYS), JSON, max_size=3))
def test_any_config_is_read_or_refused_in_one_line(junk):
    try:
        spec = read_spec({"model_type": "qwen3", **REQUIRED, **junk})
    except KogtuneError as error:
        assert "\n" not in str(error)
    else:
        assert spec.parameters > 0
