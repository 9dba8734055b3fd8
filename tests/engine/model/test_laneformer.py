"""Tests of loading Laneformer checkpoints, and of their logits in the torch backend."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kogtune import Engine, KogtuneError
from kogtune.engine.loader.shapes import SHAPES
from kogtune.engine.model.families import read_spec
from kogtune.engine.model.spec import Llama3Band, Rope
from kogtune.engine.parallel.placement import Placement
from tests.support import laneformers
from tests.support.checkpoints import random_ids, relative_error
from tests.support.laneformers import SAMPLE_LOGITS, SAMPLE_TOKENS, defined_logits
from tests.support.rules import rule_for

SAMPLE = laneformers.CONFIGS["lanes-sample"]


def test_the_test_suites_own_laneformer_matches_the_sample_logits(model):
    assert relative_error(defined_logits(model("lanes-sample"), SAMPLE_TOKENS, torch.float32), SAMPLE_LOGITS) < 2e-5


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_engine_matches_the_sample_logits(model, device, ranks):
    exact = Engine(model("lanes-sample"), dtype="float32", devices=[device] * ranks).logits(SAMPLE_TOKENS)
    assert relative_error(exact, SAMPLE_LOGITS) < 2e-5
    rough = Engine(model("lanes-sample"), backend="torch", devices=[device] * ranks).logits(SAMPLE_TOKENS)
    rule_for(model("lanes-sample"), SAMPLE_TOKENS).check_logits(rough)


@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize("variant", laneformers.VARIANTS)
def test_every_variant_is_exact_after_a_chunked_prefill_past_its_window(model, monkeypatch, variant, ranks):
    monkeypatch.setattr(Placement, "prefill_chunk", 32)
    folder, ids = model(f"lanes-eight-{variant}"), random_ids(75, 37)
    engine = Engine(folder, dtype="float32", devices=["cpu"] * ranks)
    logits = engine._core.backend.logits(ids, prefilled=70)
    assert relative_error(logits, defined_logits(folder, ids, torch.float32)[70:]) < 2e-5


def test_the_delayed_and_blocking_shapes_both_have_the_published_size():
    delayed, blocking = (read_spec(SHAPES[name]) for name in ("laneformer-2b", "laneformer-2b-blocking"))
    assert delayed.parameters == blocking.parameters == 2_320_069_632
    assert delayed.dims.windows == blocking.dims.windows == (2048,) * 10 + (0,) * 5
    assert delayed.key != blocking.key


def test_older_config_keys_give_the_same_spec():
    renamed = "use_attention_comm", "use_mlp_comm", "swa_layers", "norm_eps", "architectures"
    older = {key: value for key, value in SAMPLE.items() if key not in renamed}
    older |= {"model_type": "laneformer_tp", "use_comm": True, "sliding_window_n_layers": 4, "rms_norm_eps": 1e-5}
    assert read_spec(older) == read_spec(SAMPLE)
    assert read_spec(older | {"sliding_window_n_layers": -2}).dims.windows == (0, 0, 0, 0, 5, 5)


def test_rope_scaling_args_are_read_as_llama3_scaling():
    band = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    scaled = read_spec(SAMPLE | {"rope_scaling_args": band | {"scaling_factor": 2.0}})
    assert scaled.rope == Rope(10000.0, 2.0, Llama3Band(1.0, 4.0, 64))


def test_a_checkpoints_own_python_is_never_run(edited):
    folder = edited("lanes-sample", auto_map={"AutoConfig": "own.Config", "AutoTokenizer": ["own.Tokenizer", None]})
    (folder / "own.py").write_text("open(__file__ + '.ran', 'w')")
    (folder / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["own.Tokenizer", null]}}')
    assert len(Engine(folder, "cpu").generate([1], 2, ignore_end=True).token_ids) == 2
    assert not list(folder.glob("*.ran"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        *(({key: ...}, key) for key in ("rope_theta", "norm_eps", "use_early_comm", "lm_head_type", "use_mlp_comm")),
        *(({key: ...}, key) for key in ("num_lanes", "broadcast_delay", "swa_layers", "sliding_window")),
        ({"lm_head_type": "lane"}, "lm_head_type 'lane' isn't supported"),
        (
            {"lm_head_type": "vocab_parallel"},
            "lm_head.weight has shape [256, 384], but config.json implies [4, 64, 384]",
        ),
        ({"lm_head_type": "vocab_parallel", "pre_norm_lane_agg": True}, "pre_norm_lane_agg"),
        ({"replicated_rmsn_scale": False}, "replicated_rmsn_scale"),
        ({"use_early_comm": "sometimes"}, "true or false"),
        ({"num_lanes": 3}, "for 3 lanes"),
        ({"num_lanes": 2}, "has shape [4, 96, 384]"),
        ({"swa_layers": ..., "sliding_window_n_layers": None}, "no swa_layers"),
        ({"sliding_window_n_layers": 3}, "differ"),
        ({"rms_norm_eps": 1e-6}, "differ"),
        ({"attention_bias": True}, "attention_bias"),
        ({"num_hidden_layers": 5}, "has the tensor model.layers.5.attention.wk.weight"),
        ({"swa_layers": [6]}, "swa_layers"),
        ({"rope_scaling_args": {"scaling_factor": 8.0}}, "original_max_position_embeddings"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_missing_or_unsupported_setting_is_refused_by_name(edited, refused, changes, cause):
    assert cause in refused("bench", edited("lanes-sample", **changes), "--new-tokens", 4)


KEYS = [*SAMPLE, "use_comm", "sliding_window_n_layers", "rope_scaling_args", "rms_norm_eps"]
scalars = st.none() | st.booleans() | st.integers(-9, 9) | st.floats() | st.text(max_size=3)
values = scalars | st.lists(scalars, max_size=3) | st.dictionaries(st.sampled_from(["factor", "rope_type"]), scalars)


@given(st.dictionaries(st.sampled_from(KEYS), values, max_size=2))
def test_any_config_is_refused_or_divides_among_its_lanes(changes):
    try:
        dims = read_spec(SAMPLE | changes).dims
    except KogtuneError as error:
        assert "\n" not in str(error)
    else:
        assert dims.heads % dims.delay.lanes == dims.kv_heads % dims.delay.lanes == dims.ffn % dims.delay.lanes == 0
        assert len(dims.windows) == dims.layers
