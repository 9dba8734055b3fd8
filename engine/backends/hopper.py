"""The `hopper` backend: prefill in torch, then one launch of the monokernel for the whole reply."""

import os
import time
from collections.abc import Generator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from kogtune.engine.backends.base import Backend, Placement
from kogtune.engine.cache import KVCache
from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.reference import Transformer
from kogtune.engine.sampling import Sampling
from kogtune.engine.spec import ModelSpec
from kogtune.engine.weights import Weights
from kogtune.kernels.compiler import kernel_version
from kogtune.kernels.hopper import config as space
from kogtune.kernels.hopper.config import HopperConfig
from kogtune.kernels.hopper.launch import DecodeKernel
from kogtune.kernels.hopper.program import Build, Cache, Model, Request
from kogtune.probes.identity import Device

_DEFAULT_TIMEOUT_MS = 2000
_PENDING = -1
_POLL_S = 20e-6  # sleeping frees the core and the GIL, and delays a token by about a tenth of a millisecond
_LOGITS_PER_LAUNCH = 1 << 24  # bounds the GPU memory that `logits` takes
_KERNEL_DTYPES = {"bfloat16": "bf16", "float16": "fp16"}


def build_for(spec: ModelSpec, config: HopperConfig) -> Build:
    return Build(spec.dims, _KERNEL_DTYPES[spec.dtype], config)


class HopperBackend(Backend[HopperConfig]):
    name = "hopper"
    config_type = HopperConfig

    @staticmethod
    def version() -> str:
        return kernel_version()

    @staticmethod
    def unsupported(spec: ModelSpec, device: Device) -> str | None:
        if not device.is_hopper:
            return f"it needs an H100 or H200, and the device is {device.name}"
        if spec.dtype not in _KERNEL_DTYPES:
            return f"it runs bfloat16 and float16, not {spec.dtype}"
        return space.unsupported(spec.dims)

    @staticmethod
    def default_config(placement: Placement) -> HopperConfig:
        return space.default_config(placement.spec.dims, placement.device.hardware.units)

    @staticmethod
    def problem(config: HopperConfig, placement: Placement) -> str | None:
        return config.problem(placement.device.hardware.units)

    def __init__(self, placement: Placement, weights: Weights) -> None:
        self._placement, self._device = placement, weights.embedding.device
        cache = KVCache.allocate(placement.spec, placement.max_context, weights.embedding.dtype, self._device)
        self._model = Transformer(placement.spec, weights, cache)
        self._timeout_ms = _timeout_ms()
        self._kernels: dict[HopperConfig, DecodeKernel] = {}
        self._chosen = torch.empty(placement.max_context, dtype=torch.int32, pin_memory=True)
        self._cancel = torch.zeros(1, dtype=torch.int32, pin_memory=True)

    def configure(self, config: HopperConfig) -> None:
        if problem := self.problem(config, self._placement):
            raise KogtuneError(problem)
        if config not in self._kernels:
            with torch.cuda.device(self._device):
                self._kernels[config] = self._load(config)
        self._kernel = self._kernels[config]

    def decode(self, prompt: Sequence[int], sampling: Sampling) -> Generator[int, None, None]:
        self._model.prefill(prompt[:-1])
        yield from self._run(prompt[-1:], len(prompt) - 1, sampling)

    def logits(self, token_ids: Sequence[int], prefilled: int = 0) -> Tensor:
        self._model.prefill(token_ids[:prefilled])
        vocab = self._placement.spec.dims.vocab
        result = torch.empty(len(token_ids) - prefilled, vocab, dtype=torch.float32)
        stride = max(_LOGITS_PER_LAUNCH // vocab, 1)
        for start in range(prefilled, len(token_ids), stride):
            given = token_ids[start : start + stride]
            logits = torch.empty(len(given), vocab, dtype=torch.float32, device=self._device)
            for _ in self._run(given, start, Sampling(len(given)), logits):
                pass
            result[start - prefilled :][: len(given)] = logits
        return result

    def _run(
        self, given: Sequence[int], start: int, sampling: Sampling, logits: Tensor | None = None
    ) -> Generator[int, None, None]:
        """Launch, and pass on each token that appears in host memory. The kernel has ended when this has."""
        chosen, cancel = self._chosen.numpy(), self._cancel.numpy()
        chosen[: sampling.max_tokens], cancel[0] = _PENDING, 0
        request = self._request(given, start, sampling, logits)
        workspace = torch.zeros(self._kernel.workspace_words, dtype=torch.int32, device=self._device)
        stream = torch.cuda.current_stream(self._device)
        try:
            with torch.cuda.device(self._device):
                self._kernel.launch(request, workspace, self._timeout_ms)
            finished = stream.record_event()
            for step in range(sampling.max_tokens):
                while chosen[step] == _PENDING and not finished.query():
                    time.sleep(_POLL_S)
                if (token := int(chosen[step])) == _PENDING:
                    raise KogtuneError(
                        f"the kernel gave up after waiting {self._timeout_ms} ms for one of its programs; "
                        "try again, or raise KOGTUNE_WAIT_TIMEOUT_MS if the GPU is shared or under a debugger"
                    )
                yield token
                if token in sampling.end_tokens:
                    return
        except RuntimeError as error:  # a grid that can't be resident, or a fault on the GPU
            raise KogtuneError(f"the kernel failed: {first_line(error)}") from error
        finally:
            cancel[0] = 1
            with suppress(RuntimeError):  # a fault is raised again by every later call
                stream.synchronize()

    def _request(self, given: Sequence[int], start: int, sampling: Sampling, logits: Tensor | None) -> Request:
        is_end = torch.zeros(self._placement.spec.dims.vocab, dtype=torch.int8)
        is_end[list(sampling.end_tokens)] = 1
        return Request(
            start=start,
            steps=sampling.max_tokens,
            given=torch.tensor(given, dtype=torch.int32, device=self._device),
            given_count=len(given),
            is_end=is_end.to(self._device),
            temperature=sampling.temperature,
            seed=sampling.seed,
            chosen=self._chosen,
            cancel=self._cancel,
            logits=logits,
            keep_logits=int(logits is not None),
        )

    def _load(self, config: HopperConfig) -> DecodeKernel:
        spec, weights, cache = self._placement.spec, self._model.weights, self._model.cache
        optional = {
            "qkv_gain": weights.qkv.gain,
            "gate_up_gain": weights.gate_up.gain,
            "head_gain": weights.head.gain,
            "qk_gain": weights.qk_gain,
            "qkv_bias": weights.qkv.bias,
            "out_bias": weights.out.bias,
            "gate_up_bias": weights.gate_up.bias,
            "down_bias": weights.down.bias,
        }
        windows = torch.tensor(spec.dims.windows, dtype=torch.int32, device=self._device)
        return DecodeKernel(
            build_for(spec, config),
            [projection.padded for projection in weights.projections],
            Model(embedding=weights.embedding, windows=windows, norm_eps=spec.norm_eps, **optional),
            Cache(cache.keys, cache.values, cache.cos, cache.sin, self._placement.max_context),
        )


def _timeout_ms() -> int:
    setting = os.environ.get("KOGTUNE_WAIT_TIMEOUT_MS") or str(_DEFAULT_TIMEOUT_MS)
    if not setting.isdecimal() or not 0 < int(setting) < 2**31:
        raise KogtuneError(f"KOGTUNE_WAIT_TIMEOUT_MS must be a positive number of milliseconds, not {setting!r}")
    return int(setting)
