"""The daemon's status, as `kogtune status` and Prometheus see it. The field names are stored in status.json."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from kogtune.daemon.due_jobs import Deployment, DeploymentState, Job, Trigger, deployments, plan_jobs
from kogtune.daemon.settings import Settings
from kogtune.db.file import write_atomically
from kogtune.db.store import Store
from kogtune.engine.tuning.device_locks import LockKind, engine_locks
from kogtune.engine.tuning.usage_reports import UsageReportReader

_FILE = "status.json"

State = Literal["ok", "due", "waiting", "working", "failed", "skipped"]


class JobStatus(BaseModel):
    """The state of one probe or tuning."""

    model_config = ConfigDict(frozen=True)

    subject: str
    state: State
    trigger: Trigger | None = None
    reason: str  # why the job is due, or why it isn't
    waiting: str | None = None  # why a due job isn't running
    tokens_per_s: float | None = None  # the stored tuning's speed
    setup: dict[str, str] | None = None  # a tuning's model, card, backend, kernel and config source

    def describe(self) -> str:
        return f"{self.state}: {self.reason}" + (f"; {self.waiting}" if self.waiting else "")


class Status(BaseModel):
    """What the daemon is doing, and the state of every job."""

    model_config = ConfigDict(frozen=True)

    running: bool
    pid: int | None = None
    doing: str
    items: tuple[JobStatus, ...] = ()
    jobs: dict[str, int] = {}  # the jobs that have ended since the daemon started, counted by result


def job_status(job: Job, state: State, waiting: str | None = None) -> JobStatus:
    found = job.deployment_state
    speed = found.tuning.whole_tokens_per_s if found and found.tuning and found.tuning.key == found.key else None
    return JobStatus(
        subject=job.subject,
        state=state,
        trigger=job.trigger,
        reason=job.reason,
        waiting=waiting,
        tokens_per_s=speed,
        setup=_setup(found) if found else None,
    )


def _setup(state: DeploymentState) -> dict[str, str]:
    return {
        "model": state.deployment.model,
        "card": state.card,
        "backend": state.key.backend,
        "kernel": state.key.kernel,
        "config_source": state.config_source,
    }


def problem_statuses(problems: Mapping[Deployment, str], survey_error: str | None) -> list[JobStatus]:
    """Return a status for each deployment that couldn't be resolved, or only one if the whole survey failed.

    A model that an engine once ran may have been deleted since, so it is `skipped`. One that the operator named should
    exist, so it is `failed`.
    """
    statuses = [
        JobStatus(subject=f"tune {deployment.model}", state="skipped" if deployment.uuids else "failed", reason=problem)
        for deployment, problem in problems.items()
    ]
    return (
        [JobStatus(subject="survey", state="failed", reason=survey_error)]
        if survey_error
        else [*dict.fromkeys(statuses)]
    )


def without_daemon(store: Store, settings: Settings) -> Status:
    """Survey the host in this process, and return the status that a daemon with `settings` would find."""
    from kogtune.daemon.survey import survey  # imported late, as it imports torch

    managed = deployments(settings, UsageReportReader(store.folder).read())
    found = survey(list(managed), store)
    statuses = [
        job_status(job, "waiting", "no daemon is running") if job.trigger else job_status(job, "ok")
        for job in plan_jobs(found, managed, settings, time.time())
    ]
    return Status(running=False, doing="nothing", items=(*problem_statuses(found.problems, None), *statuses))


def publish(folder: Path, status: Status) -> None:
    write_atomically(folder / _FILE, status.model_dump_json().encode())


def of_running_daemon(folder: Path) -> Status | None:
    """Return the running daemon's status, or None if no daemon holds this folder's lock."""
    host = engine_locks(folder) if folder.is_dir() else None
    if not host or not host.shows(LockKind.DAEMON):
        return None
    try:
        return Status.model_validate_json((folder / _FILE).read_bytes())
    except (OSError, ValueError):
        return Status(running=True, doing="unknown, because the daemon couldn't write its status; see its log")


def withdraw(folder: Path) -> None:
    (folder / _FILE).unlink(missing_ok=True)
