"""The daemon: see what is due, and run one job at a time on devices that are free."""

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
from kogtune.daemon.due_jobs import Item, Survey, Want, due_jobs, probe_subject, wants
from kogtune.daemon.job_process import Done, JobProcess, Void
from kogtune.daemon.reporter import Reporter
from kogtune.daemon.settings import Settings
from kogtune.daemon.signals import Signals
from kogtune.daemon.status import Line, Status, line_for, problem_lines
from kogtune.daemon.watch import guarding
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.tuning.device_locks import DeviceLocks, LockKind
from kogtune.engine.tuning.usage_reports import UsageReport, UsageReportReader
from kogtune.engine.worker import Crashed

log = logging.getLogger("kogtune")

_CYCLE_S, _POLL_S = 1.0, 0.01
_CORE_SHARE = 0.005  # asking after a GPU can be slow, and then cycles are spaced out
_SURVEY_PERIOD_S, _SURVEY_TIMEOUT_S = 3600, 600
_JOB_OVERTIME_S = 7200  # past its budget, for loading and confirming
_FIRST_RETRY_S, _LONGEST_RETRY_S, _LONGEST_RESTART_S = 60, 6 * 3600, 900
_COOLING_S = 3  # for a GPU to read as idle after a job of our own
_SURVEY, _IDLE = "survey", "idle"


class Daemon:
    def __init__(self, store: Store, load_settings: Callable[[], Settings]) -> None:
        self._store, self._load_settings = store, load_settings
        self._signals, self._usage_reports, self._reporter = (
            Signals(),
            UsageReportReader(store.folder),
            Reporter(store.folder),
        )
        self._survey = Survey((), {}, {})
        self._survey_fault: str | None = None
        self._surveyed: object = None  # the wants, and the stamps of the store and of their configs, then
        self._stamp = store.stamp()
        self._start_afresh(load_settings())

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            undo.enter_context(self._signals)
            undo.enter_context(closing(_sole_claim(self._store)))
            undo.callback(self._reporter.close)
            self._store.check_writable()
            self._reporter.serve_metrics(self._settings.metrics_port)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._undo.close()

    def run(self, once: bool = False) -> Status:
        """Until it is stopped, or with `once` until nothing is left that can run. Returns how things then stand."""
        log.info("Keeping %s tuned.", self._store.path)
        waiting_since: dict[int, float] = {}  # by how many jobs had ended
        while not self._signals.stop:
            pause_s, status = self.cycle(), self._reporter.status
            if once and status.doing == _IDLE:
                since = waiting_since.setdefault(sum(status.jobs.values()) - status.jobs["void"], time.monotonic())
                is_patient = time.monotonic() < since + self._settings.quiet + _COOLING_S
                if not is_patient or all(line.state != "waiting" for line in status.items):
                    break
            self._signals.wait(pause_s)
        log.info("Stopped.")
        return self._reporter.status.model_copy(update={"running": False, "pid": None, "doing": "nothing"})

    def cycle(self) -> float:
        """Returns how long to pause."""
        self._reload_if_asked()
        reports = self._usage_reports.read()
        wanted = wants(self._settings.located(), reports)
        if not self._refresh_survey(list(wanted)):
            return _CYCLE_S
        started = time.process_time()
        items = due_jobs(self._survey, wanted, self._settings, time.time())
        for backoff in (self._failures, self._false_starts):
            backoff.keep_only({item.subject for item in items if item.trigger})
        lines, job = problem_lines(self._survey.problems, self._survey_fault), None
        for item in items:
            line, admission = self._assess(item, reports, may_start=job is None)
            lines.append(line)
            job = (item, admission) if admission else job
        self._reporter.show(job[0].subject if job else _IDLE, lines)
        if not job:
            return min(max(_CYCLE_S, (time.process_time() - started) / _CORE_SHARE), 30 * _CYCLE_S)
        self._run_job(*job)
        self._stamp = self._store.stamp()
        return 0

    def _start_afresh(self, settings: Settings) -> None:
        self._settings, self._next_survey = settings, 0.0
        self._failures = Backoff(_FIRST_RETRY_S, _LONGEST_RETRY_S)
        self._bad_surveys = Backoff(_FIRST_RETRY_S, _SURVEY_PERIOD_S)
        self._false_starts = Backoff(settings.quiet, _LONGEST_RESTART_S)

    def _reload_if_asked(self) -> None:
        if not self._signals.reload:
            return
        self._signals.reload = False
        try:
            settings = self._load_settings()
            self._reporter.serve_metrics(settings.metrics_port)
        except KogtuneError as error:
            log.error("Keeping the old settings: %s.", error)
        else:
            self._start_afresh(settings)
            log.info("Reloaded the settings.")

    def _refresh_survey(self, wanted: list[Want]) -> bool:
        """Returns whether it is up to date. It waits for another process to finish with the store."""
        earlier, self._stamp = self._stamp, self._store.stamp()
        state = wanted, self._stamp, [_config_stamp(want.model) for want in wanted]
        if self._surveyed == state and time.monotonic() < self._next_survey:
            return True
        if self._stamp != earlier and self._surveyed:
            return False
        self._reporter.show("surveying", [it for it in self._reporter.status.items if it.state != "working"])
        self._surveyed, self._next_survey = state, time.monotonic() + _SURVEY_PERIOD_S
        try:
            found = self._await(lambda: None, _SURVEY_TIMEOUT_S, "survey.survey", wanted, self._store)
        except (Crashed, KogtuneError, OSError) as error:
            self._survey, self._survey_fault = Survey((), {}, {}), first_line(error)
        else:
            if isinstance(found, Void):
                return False
            self._survey, self._survey_fault = found, None
        if self._survey_fault or self._survey.problems:
            self._next_survey = min(self._next_survey, self._bad_surveys.add(_SURVEY, "", time.monotonic()).until)
        else:
            self._bad_surveys.forget(_SURVEY)
        return True

    def _assess(self, item: Item, reports: Sequence[UsageReport], may_start: bool) -> tuple[Line, Admission | None]:
        if not item.trigger:
            return line_for(item, "ok"), None
        if failure := self._failures.holding(item.subject, time.monotonic()):
            return line_for(item, "failed", failure.describe()), None
        if failure := self._false_starts.holding(item.subject, time.monotonic()):
            return line_for(item, "waiting", failure.describe()), None
        if item.finding and (unprobed := set(item.devices) & set(self._survey.unprobed)):
            is_stuck = any(self._failures.holding(probe_subject(it), time.monotonic()) for it in unprobed)
            return line_for(item, "failed" if is_stuck else "due", "the probe comes first"), None
        if not may_start:
            return line_for(item, "due", "another job comes first"), None
        try:
            answer = admit(item, reports, self._store.folder, self._settings.quiet)
        except OSError as error:
            answer = f"engines' marks in {self._store.folder} can't be read ({error.strerror})"
        if isinstance(answer, str):
            return line_for(item, "waiting", answer), None
        return line_for(item, "working"), answer

    def _run_job(self, item: Item, admission: Admission) -> None:
        lease, layers, settings = admission.lease, admission.layers, self._settings
        function, rest = ("jobs.tune", (item.finding.want, layers, settings)) if item.finding else ("jobs.probe", ())
        if layers:
            log.info(
                "%s: the whole model doesn't fit beside what is there, so it runs on %d layers.", item.subject, layers
            )
        result: Done | Void
        stamp = self._store.stamp()
        try:
            with guarding(lease) as disturbance:
                timeout_s = settings.budget + _JOB_OVERTIME_S
                result = self._await(disturbance, timeout_s, function, self._store.path, lease, *rest)
        except (Crashed, KogtuneError, OSError) as error:
            self._failures.add(item.subject, first_line(error), time.monotonic())
            self._reporter.count("failed")
            self._next_survey = 0  # what it went by may be out of date
            return
        if isinstance(result, Void):
            self._reporter.count("void")
            log.info("%s: stopped, as %s.", item.subject, result.reason)
            if self._store.stamp() == stamp:  # where every lull is too short, it would load the model all day
                self._false_starts.add(item.subject, "its last try was cut short, with nothing kept", time.monotonic())
            else:
                self._false_starts.forget(item.subject)
        else:
            self._reporter.count(result.result)
            log.info("%s: done; %s.", item.subject, result.detail)
            # The next survey lifts this. It keeps a job that cures nothing from running without end.
            self._failures.add(item.subject, "it is still due after its last job", time.monotonic())

    def _await(self, disturbance: Callable[[], str | None], timeout_s: float, function: str, *arguments: object) -> Any:
        """The errand's result, or a Void. It is killed as soon as there is a disturbance."""
        with JobProcess(timeout_s, function, *arguments) as process:
            while not self._signals.wait(_POLL_S, process):
                if reason := "the daemon is stopping" if self._signals.stop else disturbance():
                    return Void(reason)
                process.check_deadline()
                self._reload_if_asked()
            try:
                return process.result()
            except Crashed:
                if reason := disturbance():
                    return Void(reason)
                raise


def _config_stamp(model: str) -> tuple[int, int] | None:
    """Changes when a model's folder appears or its config is written, so that it is surveyed at once."""
    try:
        status = Path(os.path.expanduser(model), "config.json").stat()
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_size


def _sole_claim(store: Store) -> DeviceLocks:
    try:
        host = DeviceLocks(store.folder)
        if not host.claim(LockKind.DAEMON):
            raise KogtuneError(f"another daemon is keeping the store {store.path}; `kogtune status` describes it")
    except OSError as error:
        cause = "its marks are read-only" if error.errno == errno.EBADF else error.strerror
        raise KogtuneError(
            f"can't write in {store.folder} ({cause}); make it writable, or name another store with --db"
        ) from None
    return host
