"""Checks a monokernel before it first serves on a kind of card that kogtune has never run on.

The check runs a few layers in a worker process, because a kernel that crashes or hangs takes its process with it.
"""

import hashlib
import logging
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import torch

from kogtune.db.store import Store
from kogtune.engine.backends.accuracy_check import AccuracyCheck
from kogtune.engine.backends.base import Backend
from kogtune.engine.backends.torch_backend import TorchBackend
from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.loader.draft import OFF
from kogtune.engine.loader.stand_in import fewest_layers
from kogtune.engine.loader.target import Options, Target, resolve
from kogtune.engine.tuning.selection import Tunings
from kogtune.engine.worker import Crashed, Hung, Worker
from kogtune.probes.identity import Device

log = logging.getLogger("kogtune")

_PAST_SPLIT = 48  # the check's context is this far past `split_positions`, so that it has pages and splits to merge
_TIMEOUT_S = 600  # nearly all of it is for compiling


def self_checked(target: Target, store: Store) -> Target:
    """Return the target if its kernel can be trusted on this card, and else one for the other kernel or for `torch`.

    A pass is remembered beside the store. A failure is an error if the caller chose the backend.
    """
    if target.backend is TorchBackend or target.options.rehearsal or not _is_unproven(target.placement.device):
        return target
    tunings = Tunings(target, store)
    chosen, config = tunings.target, tunings.choose(context=1).config
    device, options = chosen.placement.device, _stand_in(chosen, config.split_positions + _PAST_SPLIT)
    checked = chosen.key(1), device.driver, config
    passed = store.folder / "checked" / hashlib.sha256(repr(checked).encode()).hexdigest()[:16]
    with suppress(OSError):
        if passed.exists():
            return target
    log.info("kogtune has never run on a card like %s, so it is checking its kernel first.", device.name)
    torch.cuda.empty_cache()  # the worker can't use what this process has freed
    with closing(Worker(_set_up)) as worker:
        try:
            has_run, problem = worker.call(_TIMEOUT_S, options, config)
        except (Crashed, Hung) as error:
            has_run, problem = True, str(error)
    if not has_run:
        log.warning("Using the %s kernel unchecked, as its check couldn't run: %s.", chosen.backend.name, problem)
    elif problem:
        return _fall_back(target, chosen.backend, store, f"failed its check on {device.name}: {problem}")
    else:
        with suppress(OSError):  # the check then runs at each start
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
    return target


def _is_unproven(device: Device) -> bool:
    return device.is_gpu and not device.is_hopper


def _stand_in(target: Target, context: int) -> Options:
    """Return options for a few layers of the same build, with random weights."""
    placement = target.placement
    return Options(
        target.source.name,
        backend=target.backend.name,
        dtype=placement.spec.dtype,
        max_context=context,
        devices=placement.addresses,
        layers=fewest_layers(placement.spec),
        max_batch=placement.max_batch,
        speculate="ngram" if placement.has_drafts else OFF,
        dimensions=(target.source.config, placement.spec),
    )


def _set_up() -> Callable[[Options, Any], tuple[bool, str | None]]:
    return _check


def _check(options: Options, config: Any) -> tuple[bool, str | None]:
    """Return whether the check could run, and any fault that it found or that prevented it."""
    try:
        backend, weights = resolve(options).load()
    except KogtuneError as error:  # the GPU is full, or allows only one process
        return False, first_line(error)
    backend.configure(config)
    try:
        return True, AccuracyCheck(backend, weights, backend.placement.max_context).problem()
    except torch.OutOfMemoryError:  # the reference casts a whole matrix to fp32
        return False, "the reference ran out of memory"


def _fall_back(target: Target, failed: type[Backend[Any]], store: Store, reason: str) -> Target:
    failure, others = f"the {failed.name} kernel {reason}", tuple(it for it in target.candidates if it is not failed)
    if target.options.backend is not None:
        raise KogtuneError(f"{failure}; use --backend torch")
    if others:
        log.warning("Trying the %s kernel, as %s.", others[0].name, failure)
        return self_checked(replace(target, backend=others[0], candidates=others), store)
    log.warning("Using the slower torch backend, as %s.", failure)
    dtype = target.placement.spec.dtype  # `torch` would otherwise keep a float32 checkpoint at twice the size
    return resolve(replace(target.options, backend=TorchBackend.name, dtype=dtype, prefer_cache=True))
