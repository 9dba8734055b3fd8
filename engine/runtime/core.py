"""Loads a model and starts its scheduler. `Engine`, the server and the commands each hold one `EngineCore`."""

import logging
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch

from kogtune.db.store import Store
from kogtune.engine.loader.target import Target
from kogtune.engine.runtime.scheduler import Scheduler
from kogtune.engine.runtime.self_check import self_checked
from kogtune.engine.speculation.draft_model import ModelDrafter
from kogtune.engine.speculation.drafter import Drafter
from kogtune.engine.speculation.ngram import NgramDrafter
from kogtune.engine.speculation.speculator import Speculator
from kogtune.engine.tuning.device_locks import loading
from kogtune.engine.tuning.live_config import LiveConfig
from kogtune.engine.tuning.reporter import UsageReporter
from kogtune.engine.tuning.selection import Tunings
from kogtune.engine.tuning.watcher import TuningWatcher
from kogtune.probes.cpu import using_threads

log = logging.getLogger("kogtune")


class EngineCore:
    """A loaded model and its two threads. They stop on `close()`, when the core is dropped, or at exit.

    Clients may read `backend` and `config`, but do all work through `scheduler`.
    """

    def __init__(self, target: Target, store: Store, may_draft: bool = True) -> None:
        """Without `may_draft`, it has the kernel and config that drafts would use, but makes none."""
        _check_files(target)
        tunings = Tunings(self_checked(target, store), store)
        _log_fallbacks(tunings, store)
        self.target = tunings.target
        # On a CPU, start no OpenMP pool on this thread. A second pool slows the scheduler's decoding.
        with nullcontext() if self.target.placement.device.is_gpu else using_threads(1):
            self.backend, _ = self.target.load()
            self.config = LiveConfig(self.backend, tunings)
            drafter = load_drafter(self.target, store) if may_draft else None
        _finish_loading(self.target)
        reporter = UsageReporter(self.target, store.folder)
        speculator = Speculator(self.backend, drafter) if drafter else None
        self.scheduler = Scheduler(self.backend, self.config, reporter, speculator)
        # Neither thread refers to the core, so dropping it runs the finalizer.
        watcher = TuningWatcher(tunings, store, reporter, partial(_switch, self.scheduler, self.config, store.folder))
        self.close = weakref.finalize(self, _stop, self.scheduler, watcher)


def load_drafter(target: Target, store: Store) -> Drafter | None:
    if not (target.draft_model and (draft := target.draft)):
        return NgramDrafter() if target.placement.has_drafts else None
    tunings = Tunings(draft, store)
    if (choice := tunings.choose(context=1)).source == "default":
        log.warning("Using the default config for the draft model %s: %s.", draft.source.name, choice.reason)
    if target.backend.runs_ahead and not draft.backend.runs_ahead:
        log.warning("Drafting on the slower torch backend, as no monokernel can run %s.", draft.source.name)
    backend, _ = tunings.target.load()
    vocab = target.placement.spec.dims.vocab
    return ModelDrafter(backend, LiveConfig(backend, tunings), target.draft_model.tables, vocab)


def _check_files(target: Target) -> None:
    """Read every small file now, so that a bad one is reported before the weights load."""
    target.source.check(target.placement.spec)
    _ = target.source.end_tokens, target.source.sampling_defaults
    if draft := target.draft:
        draft.source.check(draft.placement.spec)


def _log_fallbacks(tunings: Tunings, store: Store) -> None:
    if (choice := tunings.choose(context=1)).source == "default":
        log.warning("Using the default config: %s.", choice.reason)
    elif tunings.fault and store.exists():
        log.warning("Using a tuning that came with kogtune: %s.", tunings.fault)
    if (source := tunings.target.source).random_weights:
        log.info("%s has random weights, so its output means nothing.", source.name)


def _finish_loading(target: Target) -> None:
    """Wait for the caller's CUDA streams, since the scheduler's thread may use other ones."""
    for device in target.placement.distinct_devices:
        if device.is_gpu:
            torch.cuda.current_stream(device.address).synchronize()


def _switch(scheduler: Scheduler, config: LiveConfig, folder: Path, tunings: Tunings) -> None:
    """Give the scheduler new tunings, and wait until they apply."""
    # Loading a config may map the chiplets by timing, which a running daemon job would disturb.
    with loading(folder) if config.would_change(tunings) else nullcontext():
        scheduler.update_tunings(tunings).result()
    log.info("The store's tunings have changed, and the engine now uses them.")


def _stop(scheduler: Scheduler, watcher: TuningWatcher) -> None:
    scheduler.close(wait=not watcher.is_current_thread)  # the watcher may be holding the scheduler's lock
    watcher.stop()  # second, so that its last usage report includes the last request
