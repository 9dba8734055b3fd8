"""Reads a config's RoPE settings, and the context length that their scaling gives."""

import math
from typing import Any

from kogtune.engine.errors import KogtuneError
from kogtune.engine.model.settings import MAX_COUNT, Config, Number, count, flag, positive, typed
from kogtune.engine.model.spec import Llama3Band, Rope, YarnBand

_OBJECTS = "rope_parameters", "rope_scaling"
_TRAINED = "original_max_position_embeddings"
_PARTIAL = "partial_rotary_factor"
_ALSO_AT_THE_TOP = "rope_theta", _TRAINED


def read_rope(config: Config) -> tuple[Rope, int]:
    """Return the RoPE settings and the model's context length.

    The context may exceed `max_position_embeddings`, because configs often leave the unscaled length there.
    """
    settings, stated = _merged(config), count(config, "max_position_embeddings")
    theta, kind = positive(settings, "rope_theta", 10000), settings.get("rope_type", "default")
    if kind == "default":
        return Rope(theta), stated
    if kind not in ("linear", "llama3", "yarn"):
        raise KogtuneError(f"RoPE scaling of type {kind!r:.80} isn't supported, only 'linear', 'llama3' and 'yarn'")
    trained = count(settings, _TRAINED, stated)
    factor = positive(settings, "factor", stated / trained if kind == "yarn" and _TRAINED in settings else None)
    context = max(stated, round(min(trained * factor, MAX_COUNT)))
    if kind == "linear":
        return Rope(theta, factor), context
    if kind == "yarn":
        return _yarn(settings, theta, factor, trained), context
    band = Llama3Band(positive(settings, "low_freq_factor"), positive(settings, "high_freq_factor"), trained)
    # Llama 3's factor isn't the ratio of the two lengths: Llama 3.2 has a factor of 32 for 16 times the length.
    return Rope(theta, factor, band), context if stated == trained else stated


def rotary_dim(config: Config, head_dim: int, is_partial: bool) -> int:
    """Return how many of a head's dimensions rotate. `is_partial` says whether the family may rotate only some."""
    factor = positive({_PARTIAL: config.get(_PARTIAL)} | _merged(config), _PARTIAL, 1)
    if factor != 1 and not is_partial:
        raise KogtuneError(f"{_PARTIAL} isn't supported in this family")
    if factor > 1 or (rotated := int(head_dim * factor)) % 2 or not rotated:
        raise KogtuneError(f"config.json is inconsistent: {_PARTIAL} {factor:g} doesn't rotate pairs of {head_dim}")
    return rotated


def _yarn(settings: Config, theta: float, factor: float, trained: int) -> Rope:
    def optional(key: str) -> float:
        return float(typed(settings, key, Number, "a number", 0)) and positive(settings, key)

    def mscale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if theta <= 1:
        raise KogtuneError(f"rope_theta in config.json must be above 1 for YaRN, not {theta:g}")
    weights = optional("mscale"), optional("mscale_all_dim")
    default = mscale(weights[0]) / mscale(weights[1]) if all(weights) else mscale(1)
    attention_factor = positive(settings, "attention_factor", default)
    band = YarnBand(optional("beta_slow") or 1, optional("beta_fast") or 32, trained, flag(settings, "truncate", True))
    return Rope(theta, factor, band, attention_factor)


def _merged(config: Config) -> dict[str, Any]:
    """Merge the RoPE settings from every place that may hold them. Raise if two places disagree on a setting.

    Guides tell users to add `rope_scaling`, while transformers 5 saves `rope_parameters`, so an edited config has both.
    """
    places = {"the top level": {key: config.get(key) for key in _ALSO_AT_THE_TOP}}
    for name in _OBJECTS:
        places[name] = given = config.get(name) or {}
        if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
            raise KogtuneError(f"{name} in config.json must be one flat object for all layers")
    merged: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for place, given in places.items():
        for spelling, value in given.items():
            key = "rope_type" if spelling == "type" else spelling
            if value is None or (key, value) == ("rope_type", "default"):
                continue
            if key in merged and not _are_equal(merged[key], value):
                raise KogtuneError(
                    f"config.json is inconsistent: {key} is {merged[key]!r:.40} in {origins[key]} "
                    f"and {value!r:.40} in {place}; keep one"
                )
            merged[key], origins[key] = value, place
    if "factor" in merged and not {"rope_type", "type"} & (merged.keys() | places[origins["factor"]].keys()):
        raise KogtuneError(f"{origins['factor']} in config.json has a factor, but no rope_type to say how it scales")
    return merged


def _are_equal(one: Any, other: Any) -> bool:
    try:
        return float(one) == float(other)
    except (TypeError, ValueError, OverflowError):
        return bool(one == other)
