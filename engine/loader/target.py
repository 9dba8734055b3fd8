"""Resolves a caller's options to a model, its devices and a backend.

Whatever can't run is refused here, before anything large is loaded.
"""

import logging
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import triton

from kogtune.db.records import ANY_CONTEXT, Key, context_range
from kogtune.engine.backends.base import Backend
from kogtune.engine.backends.monokernel import MonokernelBackend
from kogtune.engine.backends.registry import BACKENDS, MONOKERNELS
from kogtune.engine.backends.torch_backend import TorchBackend
from kogtune.engine.errors import ContextError, KogtuneError, first_line
from kogtune.engine.loader import shapes
from kogtune.engine.loader.checkpoint import Checkpoint
from kogtune.engine.loader.draft import CHOICES, OFF, DraftModel, draft_model_name, pair, uses_mtp
from kogtune.engine.loader.files import refuse_revision
from kogtune.engine.loader.memory import fit_context
from kogtune.engine.loader.rounding import rounded_spec
from kogtune.engine.loader.source import ModelSource
from kogtune.engine.model.families import read_spec
from kogtune.engine.model.settings import Config
from kogtune.engine.model.spec import DTYPE_BYTES, DTYPE_NAMES, DType, ModelSpec
from kogtune.engine.model.weights import Weights
from kogtune.engine.parallel.devices import (
    AUTO,
    DeviceName,
    DeviceNames,
    device_counts,
    device_pool,
    find_device,
    find_devices,
    hardware_key,
    mismatch,
    peer_groups,
)
from kogtune.engine.parallel.placement import Placement, Rehearsal
from kogtune.engine.text.templates import read_template
from kogtune.engine.text.tokenizer import Tokenizer
from kogtune.kernels.paging import MAX_BATCH
from kogtune.probes.identity import Device, free_bytes

log = logging.getLogger("kogtune")


@dataclass(frozen=True)
class Options:
    """The caller's choice of model, devices and backend. A field that is None leaves the choice to kogtune."""

    model: str | os.PathLike[str]
    device: DeviceName | Device | None = None
    backend: str | None = None
    dtype: str | torch.dtype | None = None
    max_context: int | None = None
    devices: DeviceNames | None = None
    rehearsal: Rehearsal | None = None
    layers: int | None = None  # if set, run a stand-in with this many layers and random weights
    prefer_cache: bool = False  # use a cached revision, without asking the Hub for a newer one
    max_batch: int = 1
    quantize: str | None = None  # "fp8" or "int4": round a 16-bit model to this as it loads
    chat_template: str | os.PathLike[str] | None = None  # a Jinja file that replaces the checkpoint's own templates
    speculate: str | os.PathLike[str] = OFF  # a way to draft, or a draft model
    revision: str | None = None  # a branch, tag or commit of a model on the Hub
    dimensions: tuple[Config, ModelSpec] | None = None  # if set, run these with random weights, and open no checkpoint

    @property
    def devices_are_open(self) -> bool:
        """Return whether kogtune chooses the devices (`devices="auto"`)."""
        return isinstance(self.devices, str) and self.devices == AUTO


@dataclass(frozen=True)
class Target:
    """A model with its devices and backend chosen, ready to load."""

    source: ModelSource
    placement: Placement
    backend: type[Backend[Any]]
    candidates: tuple[type[Backend[Any]], ...]  # every allowed backend that can run the model, including `backend`
    options: Options
    pool: tuple[Device, ...] = ()  # with "auto", the devices that the model may move to
    draft_model: DraftModel | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        return self.source.tokenizer

    @property
    def tuned_batch(self) -> int:
        """Return the batch size in this target's keys. The torch backend steps sequences in turn, so its is 1.

        If drafts alone need the batched build, the engine takes a full batch's tunings, which are for that build.
        """
        if not issubclass(self.backend, MonokernelBackend):
            return 1
        rows = self.backend.batch_rows
        is_for_drafts = rows(self.placement) > rows(replace(self.placement, has_drafts=False))
        return MAX_BATCH if is_for_drafts else self.placement.max_batch

    @property
    def draft(self) -> "Target | None":
        """Return the draft model as a target of its own. It obeys the caller's choice of backend."""
        if not (self.draft_model and (placement := self.placement.draft)):
            return None
        source, backends = self.draft_model.source, _backends(self.options.backend, placement)
        options = Options(source.name, max_context=placement.max_context, max_batch=placement.max_batch)
        return Target(source, placement, backends[0], backends, options)

    def key(self, context: int) -> Key:
        """Return the store's key for this target's tunings at a context length.

        An engine that batches has one key for every length, so that a reply never depends on its neighbours. On the
        torch backend, that is the key of the shortest range.
        """
        spec, hardware = self.placement.spec, self.placement.device.hardware
        context = context if self.placement.max_batch == 1 else 1
        return Key(
            architecture=hardware.architecture,
            hardware=self._hardware_key,
            model=spec.key,
            dtype=spec.dtype,
            context_range=context_range(context) if self.tuned_batch == 1 else ANY_CONTEXT,
            backend=self.backend.name,
            kernel=self.backend.version(),
            lanes=self.placement.lanes_key,
            max_batch=self.tuned_batch,
        )

    def with_rows(self, max_batch: int, has_drafts: bool = False) -> "Target":
        """Return the same model, devices and backend for another batch size. The memory isn't fitted again."""
        placement = replace(self.placement, max_batch=max_batch, has_drafts=has_drafts)
        return replace(self, placement=placement, options=replace(self.options, max_batch=max_batch))

    def moved_to(self, devices: Sequence[Device]) -> "Target | None":
        """Return the same model placed on other devices of the pool, or None if it can't run there."""
        with suppress(KogtuneError):
            if not mismatch(devices):
                moved = _place(self.source, self.placement.spec, self.draft_model, devices, self.options, True)
                return replace(moved, pool=self.pool)
        return None

    def require_context(self, context: int, purpose: str) -> None:
        """Raise unless `context` tokens fit. `purpose` names what needs them, and starts the error message."""
        held, own = self.placement.max_context, self.placement.spec.context
        if context > held:
            advice = "shorten it" if held == own else f"shorten it, or raise --max-context (the model allows {own:,})"
            raise ContextError(f"{purpose} doesn't fit the context of {held:,} tokens; {advice}")

    @torch.inference_mode(False)  # a KV cache allocated in inference mode could be written only in that mode
    def load(self) -> tuple[Backend[Any], list[Weights]]:
        """Load the weights, and return the backend and each rank's weights. The backend has no config yet."""
        placement = self.placement
        self.source.check(placement.spec)
        if placement.max_context < _wanted_context(self.options.max_context, placement.spec):
            log.info("The context is cut to %d tokens, which is what fits in memory.", placement.max_context)
        try:
            weights = self.source.load_weights(placement.spec, placement.sharding, placement.addresses)
            return self.backend(placement, weights), weights
        except torch.OutOfMemoryError as error:  # another process took the memory since it was counted
            name = placement.device.name
            raise KogtuneError(f"{name} ran out of memory while loading ({first_line(error)})") from None

    @cached_property
    def _hardware_key(self) -> str:
        return hardware_key(self.placement.devices)


def resolve(options: Options, check_memory: bool = True) -> Target:
    """Choose the devices, dtype, backend and context for a model, or raise if it can't run.

    `check_memory` fits the context to the free memory, and only callers that will load the model need it. With
    `devices="auto"`, the model goes on the fewest devices that can hold it.
    """
    name = os.fspath(options.model)
    if type(options.max_batch) is not int or not 1 <= options.max_batch <= MAX_BATCH:
        raise KogtuneError(f"max_batch must be a whole number from 1 to {MAX_BATCH}, not {options.max_batch!r}")
    draft_name = draft_model_name(options.speculate)
    if options.devices is None:
        devices: tuple[Device, ...] = (find_device(options.device),)
    elif options.device is not None or options.rehearsal:
        raise KogtuneError(
            f"--devices can't go with {'a rehearsal' if options.rehearsal else '--device'}; leave one out"
        )
    else:
        devices = device_pool() if options.devices_are_open else find_devices(options.devices)
    source, spec = _open_model(name, options)
    if options.layers:
        source, spec = shapes.Shape(name, source.config), spec.with_layers(options.layers)
    spec = replace(spec, dtype=_dtype(options, spec, devices[0]))
    draft = pair(source, spec, *_open_draft(draft_name, options, devices[0])) if draft_name else None
    if options.devices_are_open:
        target = replace(_place_on_fewest(source, spec, draft, devices, options, check_memory), pool=devices)
    else:
        target = _place(source, spec, draft, devices, options, check_memory)
    if devices[0].is_gpu and options.backend is None and target.backend is TorchBackend:
        reason = MONOKERNELS[-1].unsupported(target.placement)
        log.warning("Using the slower torch backend, as no monokernel can run this: %s.", reason)
    return target


def _open_model(name: str, options: Options) -> tuple[ModelSource, ModelSpec]:
    if options.dimensions:
        config, spec = options.dimensions
        return shapes.Shape(name, config), spec
    source = _open(name, options)
    spec = read_spec(source.config, source.stored_dtype)
    spec = source.with_stored_formats(spec.with_mtp() if uses_mtp(options.speculate, source) else spec)
    return source, spec if options.quantize is None else rounded_spec(spec, options.quantize)


def _open(name: str, options: Options) -> ModelSource:
    template = None if options.chat_template is None else read_template(options.chat_template)
    if name.startswith(shapes.PREFIX):
        refuse_revision(name, options.revision)
        return shapes.Shape.named(name, template)
    return Checkpoint(name, options.prefer_cache, template, options.revision)


def _open_draft(name: str, options: Options, device: Device) -> tuple[ModelSource, ModelSpec]:
    own = Options(name, backend=options.backend, dtype=options.dtype, prefer_cache=options.prefer_cache)
    try:
        source = _open(name, own)
        spec = source.with_stored_formats(read_spec(source.config, source.stored_dtype))
    except KogtuneError as error:
        raise KogtuneError(f"speculate takes {CHOICES}, and {name!r} can't be opened as a model: {error}") from None
    return source, replace(spec, dtype=_dtype(own, spec, device))


def _place_on_fewest(
    source: ModelSource,
    spec: ModelSpec,
    draft: DraftModel | None,
    pool: Sequence[Device],
    options: Options,
    check_memory: bool,
) -> Target:
    """Place the model on the fewest devices that hold the whole context, or else on those that hold the most of it.

    The search stops at the first group that fits, because querying a GPU's free memory uses some of that memory.
    """
    groups = [group for count in device_counts(spec.dims, pool) for group in peer_groups(pool, count)]
    cut = []
    for devices in groups:
        with suppress(KogtuneError):
            target = _place(source, spec, draft, devices, options, check_memory=True)
            if target.placement.max_context == _wanted_context(options.max_context, spec):
                return target
            cut.append(target)
    roomiest = max(cut, key=lambda target: target.placement.max_context, default=None)
    return roomiest or _place(source, spec, draft, groups[-1], options, check_memory)  # nothing fits, so report why


def _place(
    source: ModelSource,
    spec: ModelSpec,
    draft: DraftModel | None,
    devices: Sequence[Device],
    options: Options,
    check_memory: bool,
) -> Target:
    """Place the model on exactly these devices, or raise if it can't run there."""
    try:
        # Querying a GPU opens a CUDA context, which takes memory and makes this process count as one of its users.
        free = sys.maxsize
        if check_memory or not devices[0].is_gpu:
            free = min(free_bytes(device) // ranks for device, ranks in Counter(devices).items())
    except RuntimeError as error:  # a GPU that is full, or in another process's exclusive use
        raise KogtuneError(f"can't open {', '.join(it.address for it in devices)} ({first_line(error)})") from None
    context = _wanted_context(options.max_context, spec)
    placement = Placement(spec, tuple(devices), context, free, options.rehearsal, options.max_batch)
    placement = replace(placement, has_drafts=options.speculate != OFF, draft_spec=draft.spec if draft else None)
    if problem := placement.sharding.problem():
        raise KogtuneError(f"{source.name} can't be sharded this way: {problem}")
    backends = _backends(options.backend, placement)
    if placement.device.is_gpu and backends[0] in MONOKERNELS and triton.knobs.runtime.interpret:
        raise KogtuneError("TRITON_INTERPRET is set, so nothing can be compiled for the GPU; unset it")
    if check_memory:
        copied = backends[0].copied_bytes(spec, placement.device)
        placement = fit_context(source.name, placement, copied, may_cut=options.max_context is None)
    else:  # an engine's pool shrinks to fit, so assume the smallest, or a config could be rejected for its memory
        placement = placement.with_smallest_pools
    return Target(source, placement, backends[0], backends, options, draft_model=draft)


def _dtype(options: Options, spec: ModelSpec, device: Device) -> DType:
    """Return the dtype to load: the caller's, else the checkpoint's, with float32 made bfloat16 for a monokernel."""
    if options.dtype is not None:
        if (name := str(options.dtype).removeprefix("torch.")) not in DTYPE_NAMES:
            raise KogtuneError(f"{name!r} is not a supported dtype; use {', '.join(DTYPE_BYTES)}")
        return DTYPE_NAMES[name]
    if spec.dtype == "float32" and _may_use_monokernel(options.backend, device):
        log.warning("Loading this float32 checkpoint as bfloat16 for the monokernel; --backend torch keeps it.")
        return "bfloat16"
    return spec.dtype


def _backends(name: str | None, placement: Placement) -> tuple[type[Backend[Any]], ...]:
    """Return the backends that the caller allows and that can run the model, with the default choice first."""
    if name is not None:
        if name not in BACKENDS:
            raise KogtuneError(f"{name!r} is not a backend; choose from {', '.join(BACKENDS)}")
        if reason := BACKENDS[name].unsupported(placement):
            advice = "" if placement.rehearsal else "; use --backend torch"
            raise KogtuneError(f"the {name} backend can't run this: {reason}{advice}")
        return (BACKENDS[name],)
    able = tuple(backend for backend in MONOKERNELS if placement.device.is_gpu and not backend.unsupported(placement))
    able = able if placement.device.is_hopper else able[::-1]  # on Blackwell the ring must win a race first
    if placement.rehearsal and not able:
        raise KogtuneError(f"a rehearsal takes a GPU that a monokernel can run this on, not {placement.device.name}")
    return able or (TorchBackend,)


def _may_use_monokernel(name: str | None, device: Device) -> bool:
    allowed = (backend for backend in MONOKERNELS if backend.name == name or (name is None and device.is_gpu))
    return any(backend.wrong_device(device) is None for backend in allowed)


def _wanted_context(max_context: int | None, spec: ModelSpec) -> int:
    if max_context is not None and (type(max_context) is not int or max_context < 2):
        raise KogtuneError(f"max_context must be a whole number of at least 2, not {max_context!r}")
    return min(max_context or spec.context, spec.context)
