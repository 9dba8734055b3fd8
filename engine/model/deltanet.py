"""Reads the settings in `config.json` that describe Qwen3.5's DeltaNet layers and its MTP head."""

from kogtune.engine.errors import KogtuneError
from kogtune.engine.model.settings import Config, count, flag, layer_types
from kogtune.kernels.states import DeltaNet

_LINEAR, _FULL = "linear_attention", "full_attention"
_MAX_TAPS = 16


def qwen_deltanet(config: Config, layers: int) -> DeltaNet | None:
    """Return the DeltaNet layers, or None if every layer has attention."""
    if not flag(config, "attn_output_gate", True):
        raise KogtuneError("attn_output_gate false isn't supported")
    if (gate := config.get("output_gate_type") or "silu") not in ("silu", "swish"):
        raise KogtuneError(f"output_gate_type {gate!r:.80} isn't supported, only 'swish'")
    interval = count(config, "full_attention_interval", 4)
    usual = [_LINEAR if (layer + 1) % interval else _FULL for layer in range(layers)]
    kinds = layer_types(config, layers, (_LINEAR, _FULL)) or usual
    if _FULL not in kinds:
        raise KogtuneError(f"a model with no layer of type {_FULL!r} isn't supported")
    key_heads, value_heads = count(config, "linear_num_key_heads", 16), count(config, "linear_num_value_heads", 32)
    if value_heads % key_heads:
        raise KogtuneError(f"config.json is inconsistent: {value_heads} linear value heads over {key_heads} key heads")
    net = DeltaNet(
        key_heads,
        value_heads,
        key_dim=count(config, "linear_key_head_dim", 128),
        value_dim=count(config, "linear_value_head_dim", 128),
        taps=count(config, "linear_conv_kernel_dim", 4, least=2, most=_MAX_TAPS),
        layers=tuple(layer for layer, kind in enumerate(kinds) if kind == _LINEAR),
    )
    return net if net.layers else None


def qwen_mtp_problem(config: Config) -> str | None:
    """Return why the config describes no MTP head that kogtune can run, or None if it describes one."""
    if (layers := count(config, "mtp_num_hidden_layers", 0, least=0)) != 1:
        return f"its mtp_num_hidden_layers is {layers}, not 1"
    if flag(config, "mtp_use_dedicated_embeddings", False):
        return "mtp_use_dedicated_embeddings isn't supported"
    return None
