"""Usage reports: small JSON files (`*.note`) that tell the daemon which models engines run, where and how fast."""

import hashlib
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt

from kogtune.db.file import write_atomically
from kogtune.db.records import Tuning

LIFETIME_S = 7 * 86400
SLOW = 0.9  # a reply below this fraction of the stored speed counts as slow
_SUFFIX = ".note"
_KEPT_SAMPLES = 32  # for each context range
_MAX_BYTES, _MAX_REPORTS = 256 << 10, 256


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Sample(_Record):
    """One reply's speed."""

    at: float  # seconds since 1970
    position: PositiveInt  # of the middle of the reply
    config: dict[str, bool | int | str]
    tokens_per_s: PositiveFloat
    cause: str | None = None  # why it may have been slow, if the engine saw a reason


class UsageReport(_Record):
    model: str
    uuids: tuple[str, ...]  # of each rank's device
    backend: str
    dtype: str
    max_context: PositiveInt
    max_batch: PositiveInt = 1  # as in the engine's tuning keys
    quantize: str | None = None  # the engine's option, which is None for a checkpoint that is quantised already
    revision: str | None = None
    spare_bytes: NonNegativeInt  # what a request may still allocate on each device
    samples: dict[str, tuple[Sample, ...]]  # oldest first, for each context range that requests have used


def write(folder: Path, report: UsageReport) -> None:
    """Merge the report into the file that identical engines share. Concurrent writers may lose a few samples."""
    name = hashlib.sha256(report.model_dump_json(exclude={"samples"}).encode()).hexdigest()
    path = folder / f"{name[:24]}{_SUFFIX}"
    samples = dict(earlier.samples) if (earlier := _read(path)) else {}
    for context_range, new in report.samples.items():
        samples[context_range] = (*samples.get(context_range, ()), *new)[-_KEPT_SAMPLES:]
    write_atomically(path, report.model_copy(update={"samples": samples}).model_dump_json().encode())


def write_for_tuning(
    folder: Path, model: str, tuning: Tuning, quantize: str | None, revision: str | None = None
) -> None:
    """Write a usage report for a model that `kogtune tune` tuned, so that the daemon manages it too."""
    folder.mkdir(exist_ok=True)
    report = UsageReport(
        model=findable_name(model),
        uuids=tuning.devices,
        backend=tuning.key.backend,
        dtype=tuning.key.dtype,
        max_context=tuning.context,
        max_batch=tuning.key.max_batch,
        quantize=quantize,
        revision=revision,
        spare_bytes=0,
        samples={tuning.key.context_range: ()},
    )
    write(folder, report)


def findable_name(model: str) -> str:
    """Make a folder's path absolute, since the daemon has another working directory. Leave other names as they are."""
    return os.path.realpath(path) if os.path.isdir(path := os.path.expanduser(model)) else model


class UsageReportReader:
    """Reads usage reports for the daemon. It parses only the files that have changed, and deletes expired ones."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known: dict[tuple[int, int, Path], UsageReport | None] = {}

    def read(self) -> Sequence[UsageReport]:
        stamps = []
        with suppress(OSError), os.scandir(self._folder) as entries:
            for entry in (entry for entry in entries if entry.name.endswith(_SUFFIX)):
                with suppress(OSError):
                    if (status := entry.stat()).st_mtime < time.time() - LIFETIME_S:
                        Path(entry).unlink()
                    else:
                        stamps.append((status.st_mtime_ns, status.st_ino, Path(entry)))
        newest = sorted(sorted(stamps)[-_MAX_REPORTS:], key=lambda stamp: stamp[-1])
        self._known = {it: self._known[it] if it in self._known else _read(it[-1]) for it in newest}
        return [report for report in self._known.values() if report]


def _read(path: Path) -> UsageReport | None:
    """Return None for a missing or damaged report. The engine's next report replaces it."""
    try:
        return UsageReport.model_validate_json(path.read_bytes()) if path.is_file() and _is_small(path) else None
    except (OSError, ValueError):
        return None


def _is_small(path: Path) -> bool:
    return path.stat().st_size <= _MAX_BYTES
