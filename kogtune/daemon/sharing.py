"""Keeps the daemon in touch with the shared folder. A thread does the I/O, so a hung mount can't delay a preemption."""

import logging
import socket
import threading
import time
from collections.abc import Iterable, Sequence

from kogtune.daemon import following
from kogtune.daemon.due_jobs import DeploymentState, Job, describe_setup
from kogtune.daemon.settings import Settings
from kogtune.daemon.status import JobStatus
from kogtune.db.records import Key, StoreError, Tuning, utc_now
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError
from kogtune.fleet.shared_folder import (
    Card,
    Claim,
    FleetPin,
    HostReport,
    Seen,
    Served,
    SharedFolder,
    digest,
    host_id,
)
from kogtune.fleet.vetting import printable, tuning_faults, with_printable_name
from kogtune.version import installed_version

log = logging.getLogger("kogtune")

_READ_PERIOD_S, _IDLE_REPORT_PERIOD_S, _CLOSE_TIMEOUT_S = 2.0, 600.0, 10.0
_PIN_RETRY_S = 60
_RENEWALS = 8  # of a claim, within `share_timeout`


class Sharing:
    """Publishes this host's report, and holds what the other hosts last published."""

    def __init__(self, store: Store, settings: Settings) -> None:
        """Raise unless the folder can be read and written."""
        assert settings.share is not None
        self._share, self._timeout_s = settings.share, settings.share_timeout
        self._folder = SharedFolder(settings.share)
        self._report = HostReport(
            id=host_id(store),
            host=printable(socket.gethostname()),
            version=installed_version(),
            running=True,
            follows=settings.follow,
            cards=(),
            models=(),
            claim=None,
            written_at=utc_now(),
        )
        self._written: HostReport | None = None
        self._written_at = 0.0
        self._seen: Sequence[Seen] = ()
        self._store, self._refused, self._next_pin_at = store, set[object](), 0.0
        self._exchange()
        self._changed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kogtune-sharing", daemon=True)
        self._thread.start()

    def with_offer(self, job: Job) -> Job:
        """Return the job as a check of another host's tuning, if there is one to take."""
        shared = (served.tuning for host, _ in self._peers() for served in host.models if served.tuning)
        return following.with_offer(job, shared, self._pins(), self._refused)

    def refuse(self, offer: Tuning) -> None:
        """Offer this tuning no more, until the settings are reloaded."""
        self._refused.add(following.identity(offer))

    def obey_pins(self, jobs: Iterable[Job]) -> bool:
        """Store a fleet's pin that needs no device, so a busy host rolls back too. Return whether there was one."""
        for job in () if time.monotonic() < self._next_pin_at else jobs:
            if job.deployment_state and (rows := following.rows_for_pin(job.deployment_state, self._pins())):
                try:
                    self._store.import_rows([], rows)
                except StoreError as error:
                    log.error("%s: can't follow the fleet's pin: %s.", job.subject, error)
                    self._next_pin_at = time.monotonic() + _PIN_RETRY_S
                    return False
                log.info("%s: applied the fleet's %s.", job.subject, "pin" if rows[-1].pinned else "release")
                return True
        return False

    def why_not_search(self, key: Key) -> str | None:
        """Return why this host leaves a search to the others, if it does.

        Every host orders the claims in the same way, so a wrong clock changes only who searches.
        """
        own, wanted = self._report.claim, digest(key)
        for host, changed_at in self._peers():
            if not (host.claim and host.claim.key == wanted and time.monotonic() < changed_at + self._timeout_s):
                continue
            if not own or own.key != wanted or (host.claim.since, host.id) < (own.since, self._report.id):
                return f"{host.host} is searching"
        return "this host follows, and no other has a newer tuning" if self._report.follows else None

    def show(self, cards: Sequence[Card], jobs: Iterable[tuple[Job, JobStatus]], searched: Key | None) -> None:
        """Set the report. A search's claim and its winner are in one file, so no host sees a gap between them."""
        models = tuple(_served(job.deployment_state, status) for job, status in jobs if job.deployment_state)
        claim = searched and Claim(key=digest(searched), since=utc_now())
        self._update(cards=tuple(cards), models=models, claim=claim)

    def switch_to(self, settings: Settings) -> bool:
        """Take new settings if they name the same folder, and return whether they do."""
        if is_same := settings.share == self._share:
            self._timeout_s, self._refused = settings.share_timeout, set()
            self._update(follows=settings.follow)
        return is_same

    def close(self) -> None:
        self._update(running=False, claim=None)
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _pins(self) -> list[FleetPin]:
        return [seen.content for seen in self._seen if isinstance(seen.content, FleetPin)]

    def _peers(self) -> list[tuple[HostReport, float]]:
        files = ((seen.content, seen.changed_at) for seen in self._seen)
        return [(it, at) for it, at in files if isinstance(it, HostReport) and it.id != self._report.id]

    def _update(self, **fields: object) -> None:
        if (report := self._report.model_copy(update=fields)) != self._report:
            self._report = report
            self._changed.set()

    def _run(self) -> None:
        fault, is_running = None, True
        while is_running:
            self._changed.wait(min(_READ_PERIOD_S, self._timeout_s / _RENEWALS))
            self._changed.clear()
            is_running = self._report.running
            try:
                self._exchange()
                fault = None
            except KogtuneError as error:
                if str(error) != fault:
                    log.error("Sharing nothing for now: %s.", fault := str(error))

    def _exchange(self) -> None:
        report = self._report
        period_s = self._timeout_s / _RENEWALS if report.claim else _IDLE_REPORT_PERIOD_S
        if report != self._written or time.monotonic() >= self._written_at + period_s:
            self._folder.write(report.model_copy(update={"written_at": utc_now()}))
            self._written, self._written_at = report, time.monotonic()
        self._seen = self._folder.read()


def _shared_tuning(state: DeploymentState) -> Tuning | None:
    """Return the tuning in use if it is this host's own for its key. A faulty one would get the report skipped."""
    if not state.tuning or state.tuning.key != state.key or state.tuning.origin == "shipped":
        return None
    tuning = with_printable_name(state.tuning)
    return None if any(tuning_faults(tuning)) else tuning


def _served(state: DeploymentState, status: JobStatus) -> Served:
    return Served(
        model=printable(state.deployment.model),
        setup=describe_setup(state.key),
        devices=state.deployment.devices or "",
        kernel=state.key.kernel,
        config_source=state.config_source,
        state=status.state,
        tuning=_shared_tuning(state),
    )
