"""The `torch` backend: the reference model, one token at a time. It runs on any device."""

from collections.abc import Generator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kogtune.engine.backends.base import Backend
from kogtune.engine.backends.torch_config import TorchConfig, source_digest, thread_limit
from kogtune.engine.errors import KogtuneError
from kogtune.engine.kvcache.cache import bytes_per_position
from kogtune.engine.model.spec import DTYPE_BYTES, DType, ModelSpec
from kogtune.engine.model.weights import Weights
from kogtune.engine.parallel.placement import Placement
from kogtune.engine.reference.transformer import Transformer
from kogtune.engine.sampling.sampler import Sampler
from kogtune.probes.cpu import using_threads

_DEFAULT_MAX_THREADS = 16  # one token's GEMVs are too small to gain from more threads


class TorchBackend(Backend[TorchConfig]):
    name = "torch"
    config_type = TorchConfig

    @staticmethod
    def version() -> str:
        return f"{source_digest()}+torch-{torch.__version__}"

    @classmethod
    def unsupported(cls, placement: Placement) -> str | None:
        return "only a monokernel can rehearse" if placement.rehearsal else None

    @staticmethod
    def default_config(placement: Placement) -> TorchConfig:
        threads = min(placement.device.hardware.units, thread_limit() or _DEFAULT_MAX_THREADS)
        return TorchConfig(1 if placement.device.is_gpu else threads, placement.spec.dtype)

    @staticmethod
    def within_limits(config: TorchConfig) -> tuple[TorchConfig, str | None]:
        if (limit := thread_limit()) and config.threads > limit:
            return replace(config, threads=limit), f"OMP_NUM_THREADS cuts its {config.threads} threads to {limit}"
        return config, None

    @staticmethod
    def problem(config: TorchConfig, placement: Placement) -> str | None:
        spec, cores = placement.spec, placement.device.hardware.units
        if type(config.threads) is not int or not 1 <= config.threads <= cores:
            return f"{config.threads!r} threads don't fit on {cores} cores"
        if config.compute_dtype not in (spec.dtype, "float32"):
            return f"a {spec.dtype} model can't be computed in {config.compute_dtype}"
        wide = DTYPE_BYTES["float32"]
        widened_bytes = spec.parameters * wide + placement.max_context * bytes_per_position(spec, wide)
        free_bytes = placement.free_bytes * placement.sharding.ranks
        if config.compute_dtype != spec.dtype and spec.weight_bytes + widened_bytes > free_bytes:
            return "there is no memory for a float32 copy unless --max-context is lower"
        return None

    @staticmethod
    def compute_dtype(config: TorchConfig, spec: ModelSpec) -> DType:
        return config.compute_dtype

    def __init__(self, placement: Placement, weights: Sequence[Weights]) -> None:
        self._placement = placement
        self.config = self.default_config(placement)
        self._model = self._in_dtype(weights, weights[0].embedding.dtype)

    def configure(self, config: TorchConfig) -> None:
        if problem := self.problem(config, self._placement):
            raise KogtuneError(problem)
        self.config = config
        if (dtype := getattr(torch, config.compute_dtype)) != self._model.ranks[0].cache.keys.dtype:
            # Converting to float32 and back loses nothing.
            self._model = self._in_dtype([part.weights for part in self._model.ranks], dtype)
            self.cache_epoch += 1

    def prefill(self, token_ids: Sequence[int], start: int = 0) -> None:
        with using_threads(self.config.threads):
            self._model.prefill(token_ids, start)

    def decode(self, prompt: Sequence[int], sampler: Sampler, cached: int = 0) -> Generator[int, None, None]:
        *history, token = prompt
        self.prefill(history[cached:], cached)
        for position in range(len(history), len(history) + sampler.max_tokens):
            token = sampler.choose(self._step(token, position), position)
            yield token
            if token in sampler.end_tokens:
                return

    def logits(self, token_ids: Sequence[int], prefilled: int = 0) -> Tensor:
        self.prefill(token_ids[:prefilled])
        return torch.stack([self._step(token_ids[at], at).cpu() for at in range(prefilled, len(token_ids))])

    def _step(self, token: int, position: int) -> Tensor:
        self._raise_if_abandoned()
        with using_threads(self.config.threads):
            return self._model.logits(self._model.forward([token], position))[0]

    @torch.inference_mode(False)  # or the cache could be written only in that mode
    def _in_dtype(self, weights: Sequence[Weights], dtype: torch.dtype) -> Transformer:
        converted = [part.to(dtype) for part in weights]
        return Transformer.with_cache(self._placement.spec, converted, self._placement.max_context, dtype)
