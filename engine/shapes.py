"""`shape:` models: real dimensions with seeded random weights, for tuning and benchmarks with no download."""

import torch

from kogtune.engine.errors import KogtuneError
from kogtune.engine.families import Config
from kogtune.engine.source import ModelSource
from kogtune.engine.spec import ModelSpec
from kogtune.engine.text import ByteTokenizer, Tokenizer
from kogtune.engine.weights import Weights

PREFIX = "shape:"


def _sized(layers: int, hidden: int, ffn: int, heads: int, kv_heads: int, tied: bool) -> dict[str, object]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": tied,
    }


def _llama3(rope_factor: float) -> dict[str, object]:
    band = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    scaling = {"rope_type": "llama3", "factor": rope_factor, **band}
    return _LLAMA | {
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rope_theta": 5e5,
        "rope_scaling": scaling,
    }


_LLAMA: dict[str, object] = {"model_type": "llama", "rms_norm_eps": 1e-5}
_SMOLLM2 = _LLAMA | {"vocab_size": 49152, "max_position_embeddings": 8192, "rope_theta": 1e5}
_QWEN3: dict[str, object] = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
}

SHAPES: dict[str, Config] = {
    "smollm2-135m": _SMOLLM2 | _sized(30, 576, 1536, 9, 3, tied=True),
    "qwen3-0.6b": _QWEN3 | _sized(28, 1024, 3072, 16, 8, tied=True),
    "llama-3.2-1b": _llama3(32.0) | _sized(16, 2048, 8192, 32, 8, tied=True),
    "qwen3-1.7b": _QWEN3 | _sized(28, 2048, 6144, 16, 8, tied=True),
    "llama-3.1-8b": _llama3(8.0) | _sized(32, 4096, 14336, 32, 8, tied=False),
    "qwen3-8b": _QWEN3 | _sized(36, 4096, 12288, 32, 8, tied=False),
    "qwen3-32b": _QWEN3 | _sized(64, 5120, 25600, 64, 8, tied=False),
}


class Shape(ModelSource):
    random_weights = True

    def __init__(self, name: str) -> None:
        if (shape := name.removeprefix(PREFIX)) not in SHAPES:
            raise KogtuneError(f"there is no shape named {shape!r}; choose from {', '.join(SHAPES)}")
        self.name, self.config = name, SHAPES[shape]

    def check(self, spec: ModelSpec) -> None:
        """Made on demand, so never incomplete."""

    def load_weights(self, spec: ModelSpec, device: str) -> Weights:
        weights = Weights.allocate(spec, device)
        generator = torch.Generator(device).manual_seed(0)
        for name, tensor in weights.by_checkpoint_name().items():
            # Products keep their input's scale, and gains are not all 1, so that a wrong kernel shows.
            mean, deviation = (1.0, 0.1) if "norm" in name else (0.0, tensor.shape[-1] ** -0.5)
            tensor.normal_(mean, deviation, generator=generator)
        return weights

    def load_tokenizer(self) -> Tokenizer:
        return ByteTokenizer()

    def end_tokens(self) -> frozenset[int]:
        return frozenset()
