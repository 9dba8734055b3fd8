"""The daemon's main loop: finds the jobs that are due, and runs them one at a time on idle devices."""

import errno
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

from kogtune.daemon.admission import Admission, admit
from kogtune.daemon.backoff import Backoff
from kogtune.daemon.due_jobs import Deployment, Job, Survey, deployments, plan_jobs, probe_subject
from kogtune.daemon.job_process import JobProcess, JobResult, Preempted
from kogtune.daemon.monitor import preemption_check
from kogtune.daemon.publisher import StatusPublisher
from kogtune.daemon.settings import Settings
from kogtune.daemon.sharing import Sharing
from kogtune.daemon.signals import Signals
from kogtune.daemon.status import JobStatus, Status, job_status, problem_statuses
from kogtune.db.confirmations import confirmations_folder
from kogtune.db.file import file_stamp
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.tuning.device_locks import DeviceLocks, LockKind
from kogtune.engine.tuning.usage_reports import UsageReport, UsageReportReader
from kogtune.engine.worker import Crashed

log = logging.getLogger("kogtune")

_CYCLE_S, _POLL_S = 1.0, 0.01
_CORE_SHARE = 0.005  # the most of one core that idle cycles may use; if querying a GPU is slow, they are spaced out
_SURVEY_PERIOD_S, _SURVEY_TIMEOUT_S = 3600, 600
_JOB_OVERTIME_S = 7200  # allowed beyond a job's budget, for a slow first trial and for finishing the confirmation
_FIRST_RETRY_S, _LONGEST_RETRY_S, _LONGEST_RESTART_S = 60, 6 * 3600, 900
_COOLING_S = 3  # how long a GPU may still read as busy after the daemon's own job
_SURVEY, _IDLE = "survey", "idle"


class Daemon:
    """Keeps one store's models tuned. Entering it takes the store's daemon lock and handles signals."""

    def __init__(self, store: Store, load_settings: Callable[[], Settings]) -> None:
        self._store, self._load_settings = store, load_settings
        self._signals = Signals()
        self._usage_reports = UsageReportReader(store.folder)
        self._publisher = StatusPublisher(store.folder)
        self._survey = Survey((), {}, {})
        self._survey_error: str | None = None
        self._surveyed: object = None  # the last survey's inputs: the deployments, and the store's and configs' stamps
        self._stamp = store.stamp()
        self._sharing: Sharing | None = None
        self._apply_settings(load_settings())

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            undo.enter_context(self._signals)
            undo.enter_context(closing(_take_daemon_lock(self._store)))
            undo.callback(self._publisher.close)
            self._store.check_writable()
            self._publisher.serve_metrics(self._settings.metrics_host, self._settings.metrics_port)
            self._share(self._settings)
            undo.callback(self._share, Settings())
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._undo.close()

    def run(self, once: bool = False) -> Status:
        """Run cycles until stopped, or with `once` until no job is left that can run. Return the final status."""
        log.info("Keeping %s tuned.", self._store.path)
        waiting_since: dict[int, float] = {}  # keyed by the number of finished jobs, so each one restarts the wait
        while not self._signals.stop:
            pause_s, status = self.cycle(), self._publisher.status
            if once and status.doing == _IDLE:
                since = waiting_since.setdefault(sum(status.jobs.values()) - status.jobs["void"], time.monotonic())
                keeps_waiting = time.monotonic() < since + self._settings.quiet + _COOLING_S
                if not keeps_waiting or all(job.state != "waiting" for job in status.items):
                    break
            self._signals.wait(pause_s)
        log.info("Stopped.")
        return self._publisher.status.model_copy(update={"running": False, "pid": None, "doing": "nothing"})

    def cycle(self) -> float:
        """Publish every job's status and run at most one job. Return the seconds to pause before the next cycle."""
        self._reload_if_asked()
        reports = self._usage_reports.read()
        managed = deployments(self._settings.with_resolved_paths(), reports)
        if not self._refresh_survey(list(managed)):
            return _CYCLE_S
        started = time.process_time()
        jobs = plan_jobs(self._survey, managed, self._settings, time.time())
        if sharing := self._sharing:
            if sharing.obey_pins(jobs):
                self._stamp = self._store.stamp()
                return 0
            jobs = list(map(sharing.with_offer, jobs))
        for backoff in (self._failures, self._wasted_attempts):
            backoff.keep_only({job.subject for job in jobs if job.trigger})
        statuses, admitted = list[JobStatus](), None
        for job in jobs:
            status, admission = self._assess(job, reports, may_start=admitted is None)
            statuses.append(status)
            admitted = (job, admission) if admission else admitted
        problems = problem_statuses(self._survey.problems, self._survey_error)
        self._publisher.show(admitted[0].subject if admitted else _IDLE, [*problems, *statuses])
        if sharing:
            sharing.show(self._survey.cards, zip(jobs, statuses, strict=True), admitted and admitted[0].searched_key)
        if not admitted:
            return min(max(_CYCLE_S, (time.process_time() - started) / _CORE_SHARE), 30 * _CYCLE_S)
        self._run_job(*admitted)
        self._stamp = self._store.stamp()
        return 0

    def _apply_settings(self, settings: Settings) -> None:
        """Switch to `settings`, clear every backoff and make a new survey due."""
        self._settings, self._next_survey = settings, 0.0
        self._failures = Backoff(_FIRST_RETRY_S, _LONGEST_RETRY_S)
        self._survey_backoff = Backoff(_FIRST_RETRY_S, _SURVEY_PERIOD_S)
        self._wasted_attempts = Backoff(settings.quiet, _LONGEST_RESTART_S)

    def _share(self, settings: Settings) -> None:
        """Join, change or leave the shared folder. If the new one can't be used, raise and keep the old."""
        if self._sharing and self._sharing.switch_to(settings):
            return
        old, self._sharing = self._sharing, Sharing(self._store, settings) if settings.share else None
        if old:
            old.close()

    def _why_not_search(self, job: Job) -> str | None:
        return self._sharing.why_not_search(job.searched_key) if self._sharing and job.searched_key else None

    def _reload_if_asked(self) -> None:
        if not self._signals.reload:
            return
        self._signals.reload = False
        try:
            settings = self._load_settings()
            self._publisher.serve_metrics(settings.metrics_host, settings.metrics_port)
            self._share(settings)
        except KogtuneError as error:
            log.error("Keeping the old settings: %s.", error)
        else:
            self._apply_settings(settings)
            log.info("Reloaded the settings.")

    def _refresh_survey(self, managed: list[Deployment]) -> bool:
        """Survey the host again if an input has changed or the last survey is old. Return whether it is up to date.

        While another process keeps changing the store, the survey is put off.
        """
        earlier, self._stamp = self._stamp, self._store.stamp()
        state = managed, self._stamp, [_config_stamp(deployment.model) for deployment in managed]
        if self._surveyed == state and time.monotonic() < self._next_survey:
            return True
        if self._stamp != earlier and self._surveyed:
            return False
        self._publisher.show("surveying", [it for it in self._publisher.status.items if it.state != "working"])
        self._surveyed, self._next_survey = state, time.monotonic() + _SURVEY_PERIOD_S
        try:
            found = self._run_in_process(lambda: None, _SURVEY_TIMEOUT_S, "survey.survey", managed, self._store)
        except (Crashed, KogtuneError, OSError) as error:
            self._survey, self._survey_error = Survey((), {}, {}), first_line(error)
        else:
            if isinstance(found, Preempted):
                return False
            self._survey, self._survey_error = found, None
        if self._survey_error or self._survey.problems:
            self._next_survey = min(self._next_survey, self._survey_backoff.add(_SURVEY, "", time.monotonic()).until)
        else:
            self._survey_backoff.forget(_SURVEY)
        return True

    def _assess(self, job: Job, reports: Sequence[UsageReport], may_start: bool) -> tuple[JobStatus, Admission | None]:
        """Return the job's status, and its admission if it can start now."""
        if not job.trigger:
            return job_status(job, "ok"), None
        if failure := self._failures.pending(job.subject, time.monotonic()):
            return job_status(job, "failed", failure.describe()), None
        if failure := self._wasted_attempts.pending(job.subject, time.monotonic()):
            return job_status(job, "waiting", failure.describe()), None
        if job.deployment_state and (unprobed := set(job.devices) & set(self._survey.unprobed)):
            is_stuck = any(self._failures.pending(probe_subject(it), time.monotonic()) for it in unprobed)
            return job_status(job, "failed" if is_stuck else "due", "the probe comes first"), None
        if reason := self._why_not_search(job):
            return job_status(job, "waiting", reason), None
        if not may_start:
            return job_status(job, "due", "another job comes first"), None
        try:
            answer = admit(job, reports, self._store.folder, self._settings.quiet)
        except OSError as error:
            answer = f"the device locks in {self._store.folder} can't be read ({error.strerror})"
        if isinstance(answer, str):
            return job_status(job, "waiting", answer), None
        return job_status(job, "working"), answer

    def _run_job(self, job: Job, admission: Admission) -> None:
        """Run the job to its end or its preemption, count the result and update its backoff."""
        lease, layers, settings = admission.lease, admission.layers, self._settings
        state = job.deployment_state
        rest: tuple[object, ...]
        function, rest = ("jobs.tune", (state.deployment, layers, settings)) if state else ("jobs.probe", ())
        if job.offer:
            function, rest = "jobs.take", (state, layers, job.offer)
        if layers:
            log.info("%s: the whole model doesn't fit in the free memory; tuning %d layers.", job.subject, layers)
        result: JobResult | Preempted
        stored = self._stored_so_far()
        try:
            with preemption_check(lease) as preemption:
                timeout_s = settings.budget + _JOB_OVERTIME_S
                result = self._run_in_process(
                    lambda: preemption() or self._why_not_search(job),
                    timeout_s,
                    function,
                    self._store.path,
                    lease,
                    *rest,
                )
        except (Crashed, KogtuneError, OSError) as error:
            self._failures.add(job.subject, first_line(error), time.monotonic())
            self._publisher.count("failed")
            self._next_survey = 0  # the job may have failed because the survey is out of date
            return
        if isinstance(result, Preempted):
            self._publisher.count("void")
            log.info("%s: preempted, because %s.", job.subject, result.reason)
            if self._stored_so_far() == stored:  # back off, or short idle gaps would reload the model all day
                cause = "its last try was preempted before it stored anything"
                self._wasted_attempts.add(job.subject, cause, time.monotonic())
            else:
                self._wasted_attempts.forget(job.subject)
        elif self._sharing and job.offer and result.result == "refused":
            self._publisher.count(result.result)
            log.warning("%s: %s.", job.subject, result.detail)
            self._sharing.refuse(job.offer)
        else:
            self._publisher.count(result.result)
            log.info("%s: done; %s.", job.subject, result.detail)
            # Back off, so that a job that stays due can't loop. If the next survey finds it not due, this is dropped.
            self._failures.add(job.subject, "it is still due after its last job", time.monotonic())

    def _stored_so_far(self) -> object:
        """Return a value that changes whenever a job stores a trial, or a timing of its confirmation."""
        return self._store.stamp(), file_stamp(confirmations_folder(self._store))

    def _run_in_process(
        self, preemption: Callable[[], str | None], timeout_s: float, function: str, *arguments: object
    ) -> Any:
        """Run `function` in a job process and return its result, or kill it and return `Preempted`.

        The process is killed as soon as `preemption` gives a reason or the daemon is told to stop.
        """
        with JobProcess(timeout_s, function, *arguments) as process:
            while not self._signals.wait(_POLL_S, process):
                if reason := "the daemon is stopping" if self._signals.stop else preemption():
                    return Preempted(reason)
                process.check_deadline()
                self._reload_if_asked()
            try:
                return process.result()
            except Crashed:
                if reason := preemption():
                    return Preempted(reason)
                raise


def _config_stamp(model: str) -> tuple[int, ...] | None:
    """Return a value that changes when a model's folder appears or its config.json is written, to prompt a survey."""
    return file_stamp(Path(os.path.expanduser(model), "config.json"))


def _take_daemon_lock(store: Store) -> DeviceLocks:
    """Take the lock that allows only one daemon for each store."""
    try:
        host = DeviceLocks(store.folder)
        if not host.claim(LockKind.DAEMON):
            raise KogtuneError(f"another daemon is already running for the store {store.path}; see `kogtune status`")
    except OSError as error:
        cause = "its lock files are read-only" if error.errno == errno.EBADF else error.strerror
        raise KogtuneError(
            f"can't write in {store.folder} ({cause}); make it writable, or name another store with --db"
        ) from None
    return host
