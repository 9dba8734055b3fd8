"""What the daemon is doing, as it tells `kogtune status` and Prometheus."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from kogtune.daemon.due_jobs import Item, Trigger, Want, due_jobs, wants
from kogtune.daemon.settings import Settings
from kogtune.db.file import write_atomically
from kogtune.db.store import Store
from kogtune.engine.tuning.device_locks import LockKind, engine_locks
from kogtune.engine.tuning.usage_reports import UsageReportReader

_FILE = "status.json"

State = Literal["ok", "due", "waiting", "working", "failed", "skipped"]


class Line(BaseModel):
    model_config = ConfigDict(frozen=True)

    subject: str
    state: State
    trigger: Trigger | None = None
    reason: str  # why it is due, or how it stands if it isn't
    waiting: str | None = None  # why it is put off
    tokens_per_s: float | None = None  # as stored

    def describe(self) -> str:
        return f"{self.state}: {self.reason}" + (f"; {self.waiting}" if self.waiting else "")


class Status(BaseModel):
    model_config = ConfigDict(frozen=True)

    running: bool
    pid: int | None = None
    doing: str
    items: tuple[Line, ...] = ()
    jobs: dict[str, int] = {}  # since the start, by result


def line_for(item: Item, state: State, waiting: str | None = None) -> Line:
    found = item.finding
    speed = found.tuning.whole_tokens_per_s if found and found.tuning and found.tuning.key == found.key else None
    return Line(
        subject=item.subject, state=state, trigger=item.trigger, reason=item.reason, waiting=waiting, tokens_per_s=speed
    )


def problem_lines(problems: Mapping[Want, str], survey_fault: str | None) -> list[Line]:
    """A model that an engine once ran may well be gone. One that the operator named should be there."""
    lines = [
        Line(subject=f"tune {want.model}", state="skipped" if want.uuids else "failed", reason=problem)
        for want, problem in problems.items()
    ]
    return [Line(subject="survey", state="failed", reason=survey_fault)] if survey_fault else [*dict.fromkeys(lines)]


def without_daemon(store: Store, settings: Settings) -> Status:
    from kogtune.daemon.survey import survey  # it imports torch

    wanted = wants(settings, UsageReportReader(store.folder).read())
    found = survey(list(wanted), store)
    lines = [
        line_for(item, "waiting", "no daemon is running") if item.trigger else line_for(item, "ok")
        for item in due_jobs(found, wanted, settings, time.time())
    ]
    return Status(running=False, doing="nothing", items=(*problem_lines(found.problems, None), *lines))


def publish(folder: Path, status: Status) -> None:
    write_atomically(folder / _FILE, status.model_dump_json().encode())


def of_running_daemon(folder: Path) -> Status | None:
    host = engine_locks(folder) if folder.is_dir() else None
    if not host or not host.shows(LockKind.DAEMON):
        return None
    try:
        return Status.model_validate_json((folder / _FILE).read_bytes())
    except (OSError, ValueError):
        return Status(running=True, doing="unknown, as it couldn't write its status; see its log")


def withdraw(folder: Path) -> None:
    (folder / _FILE).unlink(missing_ok=True)
