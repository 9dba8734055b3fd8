"""What both monokernel backends do: prefill in torch, then one launch for the whole reply."""

import logging
import os
import time
from abc import abstractmethod
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from kogtune.engine.backends.base import Backend, Placement
from kogtune.engine.backends.launching import GpuLauncher, Launcher
from kogtune.engine.backends.workspace import Workspace
from kogtune.engine.cache import KVCache
from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.reference import Transformer
from kogtune.engine.sampling import Sampling
from kogtune.engine.spec import ModelSpec
from kogtune.engine.weights import Weights
from kogtune.kernels.common.arguments import Cache, Model, Request
from kogtune.kernels.common.build import Build, unsupported
from kogtune.kernels.common.routes import RouteShape
from kogtune.kernels.compiler import kernel_version
from kogtune.kernels.hopper.config import HopperConfig
from kogtune.kernels.portable.config import PortableConfig
from kogtune.probes.identity import Device
from kogtune.probes.results import Skipped

log = logging.getLogger("kogtune")

KERNEL_DTYPES = {"bfloat16": "bf16", "float16": "fp16"}
_PENDING = -1
_POLL_S = 20e-6  # sleeping frees the core and the GIL, and delays a token by about a tenth of a millisecond
_LOGITS_PER_LAUNCH = 1 << 24  # bounds the GPU memory that `logits` takes

KernelConfig = TypeVar("KernelConfig", bound=HopperConfig | PortableConfig)


class MonokernelBackend(Backend[KernelConfig]):
    @staticmethod
    def version() -> str:
        return kernel_version()

    @classmethod
    def unsupported(cls, spec: ModelSpec, device: Device) -> str | None:
        wrong_dtype = None if spec.dtype in KERNEL_DTYPES else f"it runs bfloat16 and float16, not {spec.dtype}"
        return cls.wrong_device(device) or wrong_dtype or unsupported(spec.dims)

    @staticmethod
    @abstractmethod
    def wrong_device(device: Device) -> str | None:
        """Why no model can run on this device, or None if one can."""

    @staticmethod
    @abstractmethod
    def build(config: KernelConfig, placement: Placement) -> Build: ...

    @staticmethod
    def launcher(device: Device) -> Launcher:
        return GpuLauncher(device)

    def __init__(self, placement: Placement, weights: Weights) -> None:
        self._placement, self._launcher = placement, self.launcher(placement.device)
        self._timeout_ms = _timeout_ms(self._launcher.default_timeout_ms)
        spec, empty, place = placement.spec, self._launcher.empty, self._launcher.place
        cache = KVCache.allocate(spec, placement.max_context, weights.embedding.dtype, weights.embedding.device, empty)
        self._model = Transformer(spec, weights, cache)
        self._weights = Model(
            *(place(field) if isinstance(field, Tensor) else field for field in _model(spec, weights))
        )
        self._cache = Cache(cache.keys, cache.values, place(cache.cos), place(cache.sin), placement.max_context)
        self._chosen = empty((placement.max_context,), torch.int32, watched=True)
        self._cancel = empty((1,), torch.int32, watched=True)
        self._bound: dict[Build, tuple[Any, ...]] = {}
        self._workspaces: dict[RouteShape, Workspace | Skipped] = {}

    def configure(self, config: KernelConfig, far: bool = False) -> None:
        """`far` has each program poll the wrong copy, which shows what placement is worth."""
        if problem := self.problem(config, self._placement):
            raise KogtuneError(problem)
        if (build := self.build(config, self._placement)) not in self._bound:
            self._launcher.prepare(build)
            self._bound[build] = build.bind(self._weights, self._cache)
        if isinstance(workspace := self._workspace_for(build.routes), Skipped):
            self.configure(replace(config, copies=1))
        else:
            self.config, self._build, self._workspace = config, build, workspace.words
            self._route_table = workspace.far if far else workspace.near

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
            logits = self._launcher.empty((len(given), vocab), torch.float32)
            for _ in self._run(given, start, Sampling(len(given)), logits):
                pass
            result[start - prefilled :][: len(given)] = logits
        return result

    def _workspace_for(self, shape: RouteShape) -> Workspace | Skipped:
        """Configs share one where they can: a map is made once, and no config has better luck with its addresses."""
        if shape not in self._workspaces:
            started = time.perf_counter()
            found = self._workspaces[shape] = Workspace.allocate(self._launcher, shape)
            self.mapping_ms += (time.perf_counter() - started) * 1e3 if shape.copies > 1 else 0
            if isinstance(found, Skipped):
                log.warning("Buffer placement is off (%s), so decoding may be slower.", found.reason)
        return self._workspaces[shape]

    def _run(
        self, given: Sequence[int], start: int, sampling: Sampling, logits: Tensor | None = None
    ) -> Generator[int, None, None]:
        """Launch, and pass on each token that appears in host memory. The kernel has ended when this has."""
        launcher, build = self._launcher, self._build
        chosen, cancel = self._chosen.numpy(), self._cancel.numpy()
        chosen[: sampling.max_tokens], cancel[0] = _PENDING, 0
        request = self._request(given, start, sampling, logits)
        workspace = self._workspace.zero_()
        try:
            launcher.start(build, (*self._bound[build], request, workspace, self._route_table, self._timeout_ms))
            for step in range(sampling.max_tokens):
                while chosen[step] == _PENDING and not launcher.has_ended():
                    time.sleep(_POLL_S)
                if (token := int(chosen[step])) == _PENDING:
                    raise self._gave_up(int(workspace[build.plan.buffers.abort]))
                yield token
                if token in sampling.end_tokens:
                    return
        except RuntimeError as error:  # a grid that can't be resident, or a fault on the GPU
            raise KogtuneError(f"the kernel failed: {first_line(error)}") from error
        except KeyboardInterrupt:
            launcher.interrupt()
            raise
        finally:
            cancel[0] = 1
            with suppress(RuntimeError):  # a fault is raised again by every later call
                launcher.wait()

    def _request(self, given: Sequence[int], start: int, sampling: Sampling, logits: Tensor | None) -> Request:
        is_end = torch.zeros(self._placement.spec.dims.vocab, dtype=torch.int8)
        is_end[list(sampling.end_tokens)] = 1
        return Request(
            start=start,
            steps=sampling.max_tokens,
            given=self._launcher.place(torch.tensor(given, dtype=torch.int32)),
            given_count=len(given),
            is_end=self._launcher.place(is_end),
            temperature=sampling.temperature,
            seed=sampling.seed,
            chosen=self._chosen,
            cancel=self._cancel,
            logits=logits,
            keep_logits=int(logits is not None),
        )

    def _gave_up(self, abort_flag: int) -> KogtuneError:
        where = f" on XCD {abort_flag - 1}" if self._placement.device.is_amd else ""
        return KogtuneError(
            f"the kernel gave up{where} after waiting {self._timeout_ms} ms for one of its programs; "
            "try again, or raise KOGTUNE_WAIT_TIMEOUT_MS if the device is shared or under a debugger"
        )


def _model(spec: ModelSpec, weights: Weights) -> Model:
    return Model(
        qkv=weights.qkv.padded,
        out=weights.out.padded,
        gate_up=weights.gate_up.padded,
        down=weights.down.padded,
        head=weights.head.padded,
        embedding=weights.embedding,
        qkv_gain=weights.qkv.gain,
        gate_up_gain=weights.gate_up.gain,
        head_gain=weights.head.gain,
        qk_gain=weights.qk_gain,
        qkv_bias=weights.qkv.bias,
        out_bias=weights.out.bias,
        gate_up_bias=weights.gate_up.bias,
        down_bias=weights.down.bias,
        windows=torch.tensor(spec.dims.windows, dtype=torch.int32),
        norm_eps=spec.norm_eps,
    )


def _timeout_ms(default: int) -> int:
    setting = os.environ.get("KOGTUNE_WAIT_TIMEOUT_MS") or str(default)
    if not setting.isdecimal() or not 0 < int(setting) < 2**31:
        raise KogtuneError(f"KOGTUNE_WAIT_TIMEOUT_MS must be a positive number of milliseconds, not {setting!r}")
    return int(setting)
