"""Chooses the reader for a checkpoint's `quantization_config`."""

from typing import Any

from kogtune.engine.loader.schemes.awq import Awq
from kogtune.engine.loader.schemes.base import Scheme, unsupported
from kogtune.engine.loader.schemes.compressed_tensors import CompressedTensors
from kogtune.engine.loader.schemes.fp8 import Fp8
from kogtune.engine.loader.schemes.gptq import Gptq
from kogtune.engine.loader.schemes.mxfp4 import Mxfp4
from kogtune.engine.model.settings import Config, typed

SCHEMES: dict[str, type[Scheme]] = {
    "fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "awq": Awq,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}
# Early versions of compressed-tensors wrote the second of these, and MLX writes the third.
_KEYS = "quantization_config", "compression_config", "quantization"


def read_scheme(config: Config) -> Scheme | None:
    """Return the scheme that a config names, or None if it names none. Raise if kogtune can't read it."""
    if (key := next(filter(config.get, _KEYS), None)) is None:
        return None
    settings = typed(config, key, dict[str, Any], "an object")
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")  # older configs name no method
    method = settings.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else None)
    if (scheme := SCHEMES.get(str(method).lower())) is None:
        raise unsupported(f"quant_method {method!r:.80}" if method else "no quant_method", ", ".join(SCHEMES))
    return scheme(settings)
