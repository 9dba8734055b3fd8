"""The jobs: a probe, a tuning, and the check of another host's tuning. They run in a worker process.

A job stops as soon as an engine needs the device, and never stores a measurement that other work overlapped.
"""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from kogtune.bench.workload import Workload
from kogtune.daemon.due_jobs import Deployment, DeploymentState
from kogtune.daemon.following import held_pins, rows_for_offer
from kogtune.daemon.job_process import JobResult, Preempted
from kogtune.daemon.monitor import DeviceMonitor, Lease, preemption_check
from kogtune.daemon.settings import Settings
from kogtune.daemon.survey import options_for
from kogtune.db.lookup import pins
from kogtune.db.records import Tuning
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.target import Options
from kogtune.engine.tuning.device_locks import LockKind
from kogtune.probes.identity import identify
from kogtune.probes.results import Skipped
from kogtune.probing import probe as run_probe
from kogtune.tuner.recheck import check_tuning
from kogtune.tuner.sites import ThisHost
from kogtune.tuner.trial import TrialRunner
from kogtune.tuner.tune import tune as run_tune

_POLL_S = 0.001


def probe(path: Path, lease: Lease) -> JobResult | Preempted:
    """Run a quick probe of the leased device, and store it."""

    def work(store: Store) -> JobResult:
        found = run_probe(identify(lease.devices[0].address), store, quick=True).found
        if isinstance(found.bandwidth, Skipped):
            raise KogtuneError(f"the bandwidth probe {found.bandwidth.reason}")
        return JobResult("probed", f"it reads {found.bandwidth.read_gb_per_s:,.0f} GB/s")

    return _guarded(work, path, lease)


def tune(
    path: Path, lease: Lease, deployment: Deployment, layers: int | None, settings: Settings
) -> JobResult | Preempted:
    """Start or resume the deployment's search, on only `layers` layers if that is given, and store the winner."""

    def work(store: Store) -> JobResult:
        options, make_runner = replace(options_for(deployment), layers=layers), partial(_PreemptibleRunner, lease)
        outcome = run_tune(
            options,
            store,
            settings.trials,
            settings.budget,
            deployment.context,
            None,
            ThisHost(make_runner),
            is_daemon=True,
        )
        speed = f"{outcome.tuning.tokens_per_s:,.1f} tokens/s" + (f" on {layers} layers" if layers else "")
        if outcome.promoted:
            return JobResult("promoted", f"a new config wins, at {speed}")
        return JobResult("kept", f"the config in use stays, at {speed}")

    return _guarded(work, path, lease)


def take(path: Path, lease: Lease, state: DeploymentState, layers: int | None, offer: Tuning) -> JobResult | Preempted:
    """Check another host's tuning on the leased devices, and store it with their own speed if it passes."""

    def work(store: "_GuardedStore") -> JobResult:
        options, make_runner = replace(options_for(state.deployment), layers=layers), partial(_PreemptibleRunner, lease)
        found = check_tuning(offer, options, store, state.deployment.context, make_runner)
        store.raise_if_preempted()  # a trial that was cut short says nothing about the config
        if isinstance(found, str):
            return JobResult("refused", f"the shared config is refused, as {found}")
        with store.transaction():
            known = held_pins(state)  # these pins are illegal here, so only a new pin blocks the offer
            if not found.pinned and any(
                it not in known for it in pins(store.current_tunings(found.key.model), found.key)
            ):
                return JobResult("kept", "a config was pinned meanwhile")
            for row in rows_for_offer(state, found):
                store.add_tuning(row)
        return JobResult("taken", f"the shared config passes, at {found.tokens_per_s:,.1f} tokens/s")

    return _guarded(work, path, lease)


class _PreemptedError(Exception):
    pass


class _GuardedStore(Store):
    """A store that checks for preemption before each write, as the daemon's kill may come a moment too late."""

    def __init__(self, path: Path, lease: Lease) -> None:
        super().__init__(path)
        self._lease = lease
        self._job_lock = _take_job_lock(lease)  # the lock lasts as long as this reference

    def check_writable(self) -> None:
        """Do nothing. The daemon has already checked, and it would mistake a change of the file for progress."""

    def before_storing(self) -> None:
        self.raise_if_preempted()

    def raise_if_preempted(self) -> None:
        with preemption_check(self._lease) as preemption:
            if reason := preemption():
                raise _PreemptedError(reason)


class _PreemptibleRunner(TrialRunner):
    """A trial runner that cancels its kernel and exits when an engine needs the device.

    Killing the process isn't enough: its kernel would keep running until the driver had cleaned up.
    """

    def __init__(self, lease: Lease, options: Options, workload: Workload) -> None:
        threading.Thread(target=self._exit_on_request, args=(_take_job_lock(lease), lease), daemon=True).start()
        super().__init__(options, workload)

    def _exit_on_request(self, monitor: DeviceMonitor, lease: Lease) -> None:
        while not monitor.engine_activity(lease):
            time.sleep(_POLL_S)
        if backend := getattr(self, "_backend", None):
            backend.abandon()
        os._exit(0)


def _take_job_lock(lease: Lease) -> DeviceMonitor:
    """Hold the host's JOB lock for as long as the returned monitor lives.

    An engine takes its own lock and then checks for JOB. A job takes JOB and then checks for the engine's lock, so at
    least one of them always sees the other.
    """
    monitor = DeviceMonitor(lease.folder, lease.devices)
    monitor.host.show(LockKind.JOB)
    return monitor


def _guarded(work: Callable[[_GuardedStore], JobResult], path: Path, lease: Lease) -> JobResult | Preempted:
    """Call `work` with a guarded store, and return `Preempted` if anything else uses the devices meanwhile."""
    store = _GuardedStore(path, lease)
    try:
        store.raise_if_preempted()
        return work(store)
    except _PreemptedError as error:
        return Preempted(str(error))
