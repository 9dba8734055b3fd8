"""Settles what will run where, and refuses what can't, before anything large is loaded."""

import logging
import os
import re
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import triton

from kogtune.db.records import Key, context_range
from kogtune.engine import shapes
from kogtune.engine.backends import BACKENDS, MONOKERNELS
from kogtune.engine.backends.base import Backend, Placement
from kogtune.engine.backends.plain import TorchBackend
from kogtune.engine.cache import bytes_per_position
from kogtune.engine.checkpoint import Checkpoint
from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.families import read_spec
from kogtune.engine.reference import working_bytes
from kogtune.engine.source import ModelSource
from kogtune.engine.spec import DTYPE_BYTES, DType, ModelSpec
from kogtune.engine.text import Tokenizer
from kogtune.engine.weights import Weights
from kogtune.probes.identity import Device, free_bytes, identify

log = logging.getLogger("kogtune")

_DTYPE_NAMES: dict[str, DType] = {
    **{name: name for name in DTYPE_BYTES},
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
}
_LEAST_CONTEXT = 256  # a model that leaves room for less counts as too big
_HEADROOM_BYTES = 512 << 20  # for libraries' own workspaces


@dataclass(frozen=True)
class Options:
    """What the caller asked for. None leaves the choice to kogtune."""

    model: str | os.PathLike[str]
    device: str | torch.device | None = None
    backend: str | None = None
    dtype: str | torch.dtype | None = None
    max_context: int | None = None


@dataclass(frozen=True)
class Target:
    source: ModelSource
    placement: Placement
    backend: type[Backend[Any]]
    candidates: tuple[type[Backend[Any]], ...]  # the backends that may serve, this one among them

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.source.load_tokenizer()

    def key(self, context: int) -> Key:
        spec, hardware = self.placement.spec, self.placement.device.hardware
        return Key(
            architecture=hardware.architecture,
            hardware=hardware.key,
            model=spec.key,
            dtype=spec.dtype,
            context_range=context_range(context),
            backend=self.backend.name,
            kernel=self.backend.version(),
        )

    def require_context(self, context: int, purpose: str) -> None:
        """`purpose` opens the error: what it is that takes `context` positions."""
        held, own = self.placement.max_context, self.placement.spec.context
        if context > held:
            cure = "shorten it" if held == own else f"shorten it, or raise --max-context (the model allows {own:,})"
            raise KogtuneError(f"{purpose} doesn't fit the context of {held:,} tokens; {cure}")

    @torch.inference_mode(False)  # or the cache could be written only in that mode
    def load(self) -> tuple[Backend[Any], Weights]:
        """The backend still needs a config."""
        spec, device = self.placement.spec, self.placement.device
        self.source.check(spec)
        try:
            weights = self.source.load_weights(spec, device.address)
            return self.backend(self.placement, weights), weights
        except torch.OutOfMemoryError as error:  # another process took the memory since it was counted
            raise KogtuneError(f"{device.name} ran out of memory while loading ({first_line(error)})") from None


def resolve(options: Options, check_memory: bool = True) -> Target:
    """`check_memory` is for callers that will load the model."""
    name = os.fspath(options.model)
    device = _device(options.device)
    source = shapes.Shape(name) if name.startswith(shapes.PREFIX) else Checkpoint(name)
    spec = read_spec(source.config)
    spec = replace(spec, dtype=_dtype(options, spec, device))
    backends = _backends(options.backend, spec, device)
    if device.is_gpu and backends[0] in MONOKERNELS and triton.knobs.runtime.interpret:
        raise KogtuneError("TRITON_INTERPRET is set, so nothing can be compiled for the GPU; unset it")
    free = free_bytes(device)
    wanted = _wanted_context(options.max_context, spec)
    if check_memory:
        copied = backends[0].copied_bytes(spec, device)
        wanted = _fit_context(name, spec, device, free, copied, wanted, may_cut=options.max_context is None)
    return Target(source, Placement(spec, device, wanted, free), backends[0], backends)


def _device(wanted: str | torch.device | None) -> Device:
    gpus = torch.cuda.device_count()
    address = str(wanted) if wanted is not None else "cuda" if gpus else "cpu"
    if address == "cpu":
        return identify(address)
    if not (match := re.fullmatch(r"cuda(?::(\d+))?|(\d+)", address)):
        raise KogtuneError(f"{address!r} is not a device; use cpu, cuda or cuda:N")
    index = int(match[1] or match[2] or (torch.cuda.current_device() if gpus else 0))
    if index >= gpus:
        raise KogtuneError(f"there is no device {address}: torch sees {gpus} GPUs; choose another with --device")
    return identify(f"cuda:{index}")


def _dtype(options: Options, spec: ModelSpec, device: Device) -> DType:
    if options.dtype is not None:
        if (name := str(options.dtype).removeprefix("torch.")) not in _DTYPE_NAMES:
            raise KogtuneError(f"{name!r} is not a supported dtype; use {', '.join(DTYPE_BYTES)}")
        return _DTYPE_NAMES[name]
    if spec.dtype == "float32" and _may_use_monokernel(options.backend, device):
        log.warning("Loading this float32 checkpoint as bfloat16 for the monokernel; --backend torch keeps it.")
        return "bfloat16"
    return spec.dtype


def _backends(name: str | None, spec: ModelSpec, device: Device) -> tuple[type[Backend[Any]], ...]:
    """Those that the caller allows and that can run, the usual choice first."""
    if name is not None:
        if name not in BACKENDS:
            raise KogtuneError(f"{name!r} is not a backend; choose from {', '.join(BACKENDS)}")
        if reason := BACKENDS[name].unsupported(spec, device):
            raise KogtuneError(f"the {name} backend can't run this: {reason}; use --backend torch")
        return (BACKENDS[name],)
    if device.is_gpu:
        reasons = {backend: backend.unsupported(spec, device) for backend in MONOKERNELS}
        if able := tuple(backend for backend, reason in reasons.items() if reason is None):
            return able
        log.warning("Using the slower torch backend, as no monokernel can run this: %s.", reasons[MONOKERNELS[-1]])
    return (TorchBackend,)


def _may_use_monokernel(name: str | None, device: Device) -> bool:
    allowed = (backend for backend in MONOKERNELS if backend.name == name or (name is None and device.is_gpu))
    return any(backend.wrong_device(device) is None for backend in allowed)


def _wanted_context(max_context: int | None, spec: ModelSpec) -> int:
    if max_context is not None and (type(max_context) is not int or max_context < 2):
        raise KogtuneError(f"max_context must be a whole number of at least 2, not {max_context!r}")
    return min(max_context or spec.context, spec.context)


def _fit_context(name: str, spec: ModelSpec, device: Device, free: int, copied: int, wanted: int, may_cut: bool) -> int:
    def needed(context: int) -> int:
        cache = context * bytes_per_position(spec, DTYPE_BYTES[spec.dtype])
        return spec.weight_bytes + copied + cache + working_bytes(spec, context) + _HEADROOM_BYTES

    fits = bisect_right(range(1, wanted + 1), free, key=needed)
    if fits < (least := min(wanted, _LEAST_CONTEXT)):
        raise KogtuneError(
            f"{name} needs {needed(least) / 2**30:.1f} GiB and {device.name} has {free / 2**30:.1f} GiB free; "
            "use a smaller model or a larger device"
        )
    if fits < wanted and not may_cut:
        raise KogtuneError(f"{device.name} has memory for a context of {fits:,}, not {wanted:,}; lower --max-context")
    if fits < wanted:
        log.info("The context is cut to %d tokens, which is what fits in memory.", fits)
    return fits
