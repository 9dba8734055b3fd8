"""Reads the settings in `config.json` that only Laneformer has.

kogtune has never run the released checkpoint, so a missing setting that changes the maths is refused, not guessed.
"""

from dataclasses import replace

from kogtune.engine.errors import KogtuneError
from kogtune.engine.model.settings import Config, Whole, count, flag, positive, typed
from kogtune.kernels.dimensions import Delay, Dimensions

_HEADS = {"replicate": "mean of norms", "vocab_parallel": "own lane"}
_MAX_LANES = 1024


def with_standard_keys(config: Config) -> Config:
    """Return the config with its norm and RoPE settings under the keys that transformers uses."""
    spellings = [key for key in ("norm_eps", "rms_norm_eps") if key in config] or ["norm_eps"]
    eps, *others = {positive(config, key) for key in spellings}
    if others:
        raise KogtuneError("config.json is inconsistent: norm_eps and rms_norm_eps differ")
    common = {**config, "rms_norm_eps": eps, "rope_theta": positive(config, "rope_theta")}
    if not (scaling := config.get("rope_scaling_args")):
        return common
    if not isinstance(scaling, dict):
        raise KogtuneError(f"rope_scaling_args in config.json must be an object, not {scaling!r}")
    factor = positive(scaling, "factor" if "factor" in scaling else "scaling_factor")
    count(scaling, "original_max_position_embeddings")
    if config.get("rope_scaling"):
        raise KogtuneError("config.json has both rope_scaling and rope_scaling_args; keep one")
    return common | {"rope_scaling": {"rope_type": "llama3", **scaling, "factor": factor}}


def windows(config: Config, layers: int) -> list[int]:
    """Return each layer's sliding window, with 0 for full attention.

    `swa_layers` lists the sliding layers. Older configs count them in `sliding_window_n_layers`: from the first layer,
    or back from the last if the count is negative.
    """
    sliding = typed(config, "swa_layers", list[Whole] | None, "a list of layers")
    how_many = count(config, "sliding_window_n_layers", 0, -layers, layers)
    counted = list(range(layers)[:how_many] if how_many >= 0 else range(layers)[how_many:])
    if sliding is None and config.get("sliding_window_n_layers") is None and count(config, "sliding_window", 0, 0):
        raise KogtuneError("config.json has a sliding_window, but no swa_layers to say where")
    if counted and sliding not in (None, counted):
        raise KogtuneError("config.json is inconsistent: swa_layers and sliding_window_n_layers differ")
    sliding = counted if sliding is None else sliding
    if not all(0 <= layer < layers for layer in sliding):
        raise KogtuneError(f"swa_layers in config.json must list layers from 0 to {layers - 1}, not {sliding!r}")
    if config.get("unclamped_layers"):
        raise KogtuneError("unclamped_layers isn't supported; list the sliding layers in swa_layers")
    return [count(config, "sliding_window") if layer in sliding else 0 for layer in range(layers)]


def with_delay(config: Config, dims: Dimensions) -> Dimensions:
    """Return `dims` with the config's lanes and delayed sums added."""
    if not flag(config, "replicated_rmsn_scale", default=True):  # if this default is wrong, the shape check fails
        raise KogtuneError("replicated_rmsn_scale must be true: per-lane norm weights aren't supported")
    if biased := next((key for key in ("attention_bias", "mlp_bias") if flag(config, key, False)), None):
        raise KogtuneError(f"{biased} isn't supported in a Laneformer")
    both = flag(config, "use_comm") if "use_comm" in config else None
    delay = Delay(
        lanes=count(config, "num_lanes", least=2, most=_MAX_LANES),
        layers=count(config, "broadcast_delay"),
        attention=flag(config, "use_attention_comm", both),
        ffn=flag(config, "use_mlp_comm", both),
        early=flag(config, "use_early_comm"),
        head=_head(config),  # type: ignore[arg-type]
    )
    divided = {"num_key_value_heads": dims.kv_heads, "intermediate_size": dims.ffn}
    for key, size in (divided | ({"vocab_size": dims.vocab} if delay.head == "own lane" else {})).items():
        if size % delay.lanes:
            raise KogtuneError(f"config.json is inconsistent: {key} is {size}, for {delay.lanes} lanes")
    return replace(dims, delay=delay)


def _head(config: Config) -> str:
    kind, sums_first = config.get("lm_head_type"), flag(config, "pre_norm_lane_agg", default=False)
    if not isinstance(kind, str) or kind not in _HEADS:
        raise KogtuneError(f"lm_head_type {kind!r} isn't supported, only {' and '.join(map(repr, _HEADS))}")
    for key in ("pre_norm_lane_agg", "tie_word_embeddings"):
        if flag(config, key, False) and kind != "replicate":
            raise KogtuneError(f"config.json is inconsistent: {key} needs an lm_head_type of 'replicate'")
    return "norm of sum" if sums_first else _HEADS[kind]
