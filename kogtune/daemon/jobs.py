"""A probe or a tuning, inside a worker process. It gives way to an engine at once, and keeps nothing disturbed."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kogtune.bench.workload import Workload
from kogtune.daemon.due_jobs import Want
from kogtune.daemon.job_process import Done, Void
from kogtune.daemon.settings import Settings
from kogtune.daemon.survey import options_for
from kogtune.daemon.watch import Lease, Watch, guarding
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.target import Options
from kogtune.engine.tuning.device_locks import LockKind
from kogtune.probes.identity import identify
from kogtune.probes.results import Skipped
from kogtune.probing import probe as run_probe
from kogtune.tuner.trial import TrialRunner
from kogtune.tuner.tune import tune as run_tune

_POLL_S = 0.001


def probe(path: Path, lease: Lease) -> Done | Void:
    def work(store: Store) -> Done:
        found = run_probe(identify(lease.devices[0].address), store, quick=True).found
        if isinstance(found.bandwidth, Skipped):
            raise KogtuneError(f"the probe of bandwidth {found.bandwidth.reason}")
        return Done("probed", f"it reads {found.bandwidth.read_gb_per_s:,.0f} GB/s")

    return _guarded(work, path, lease)


def tune(path: Path, lease: Lease, want: Want, layers: int | None, settings: Settings) -> Done | Void:
    def work(store: Store) -> Done:
        options, make_rig = replace(options_for(want), layers=layers), partial(_YieldingRunner, lease)
        outcome = run_tune(options, store, settings.trials, settings.budget, want.context, None, make_rig, resume=True)
        speed = f"{outcome.tuning.tokens_per_s:,.1f} tokens/s" + (f" on {layers} layers" if layers else "")
        if outcome.promoted:
            return Done("promoted", f"a new config wins, at {speed}")
        return Done("kept", f"the config in use stays, at {speed}")

    return _guarded(work, path, lease)


class _Disturbed(Exception):
    pass


class _GuardedStore(Store):
    """The daemon kills a disturbed job, but that might come a moment after a write."""

    def __init__(self, path: Path, lease: Lease) -> None:
        super().__init__(path)
        self._lease = lease
        self._job_mark = _enter(lease)  # shown for as long as this is held

    def check_writable(self) -> None:
        """The daemon has checked, and it takes a change of the file for progress."""

    def check_undisturbed(self) -> None:
        with guarding(self._lease) as disturbance:
            if reason := disturbance():
                raise _Disturbed(reason)

    def _insert(self, table: str, *rows: dict[str, Any]) -> None:
        self.check_undisturbed()
        super()._insert(table, *rows)


class _YieldingRunner(TrialRunner):
    """Stops its own kernel, since that of a killed process runs on until the driver has cleared up after it."""

    def __init__(self, lease: Lease, options: Options, workload: Workload) -> None:
        threading.Thread(target=self._give_way, args=(_enter(lease), lease), daemon=True).start()
        super().__init__(options, workload)

    def _give_way(self, watch: Watch, lease: Lease) -> None:
        while not watch.engine_at_work(lease):
            time.sleep(_POLL_S)
        if backend := getattr(self, "_backend", None):
            backend.abandon()
        os._exit(0)


def _enter(lease: Lease) -> Watch:
    """An engine shows its mark and then looks for ours. We do the reverse, so one always sees the other."""
    watch = Watch(lease.folder, lease.devices)
    watch.host.show(LockKind.JOB)
    return watch


def _guarded(work: Callable[[Store], Done], path: Path, lease: Lease) -> Done | Void:
    store = _GuardedStore(path, lease)
    try:
        store.check_undisturbed()
        return work(store)
    except _Disturbed as disturbed:
        return Void(str(disturbed))
