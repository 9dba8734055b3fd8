"""Reads and writes the folder through which a fleet's hosts share their tunings.

A file is always replaced whole, and nothing is locked, so any shared or synced folder will do. Each host writes one
report, which only it changes. An operator's pin is a file of its own.
"""

import hashlib
import json
import logging
import os
import socket
import stat
import time
from abc import abstractmethod
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NaiveDatetime, PositiveFloat, ValidationError

from kogtune.db.file import write_atomically
from kogtune.db.lookup import Source
from kogtune.db.records import Key, Tuning
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError, first_line
from kogtune.fleet.vetting import printable, tuning_faults

log = logging.getLogger("kogtune")

MAX_FILES, MAX_BYTES = 4096, 4 << 20
_HOST_SUFFIX, _PIN_SUFFIX = ".host.json", ".pin.json"


def _vetted(tuning: Tuning) -> Tuning:
    if fault := "a date with a time zone" if tuning.measured_at.tzinfo else next(tuning_faults(tuning), None):
        raise ValueError(f"its tuning has {fault}")
    return tuning


_Text = Annotated[str, AfterValidator(printable)]
_Tuning = Annotated[Tuning, AfterValidator(_vetted)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Card(_Record):
    address: _Text
    name: _Text
    uuid: _Text
    hardware: str  # its key
    driver: _Text | None
    read_gb_per_s: PositiveFloat | None  # None unless this very card was probed


class Served(_Record):
    """A model that a host keeps tuned."""

    model: _Text
    setup: _Text  # its backend, dtype, format, and context range or batch size
    devices: _Text
    kernel: _Text
    config_source: Source
    state: _Text  # of its job
    tuning: _Tuning | None  # the one in use, if this host measured it for this kernel


class Claim(_Record):
    """Says that a host is searching. Of two claims to one key, the earlier stands."""

    key: str  # from `digest`
    since: NaiveDatetime


class SharedFile(_Record):
    format: Literal[1] = 1
    written_at: NaiveDatetime

    @property
    @abstractmethod
    def file_name(self) -> str: ...


class HostReport(SharedFile):
    id: Annotated[str, Field(pattern=r"^[\w.%~-]+$")]  # from `host_id`
    host: _Text
    version: _Text
    running: bool
    follows: bool
    cards: tuple[Card, ...]
    models: tuple[Served, ...]
    claim: Claim | None

    @property
    def file_name(self) -> str:
        return self.id + _HOST_SUFFIX


class FleetPin(SharedFile):
    """Pins a config on every host that has its key, or releases the pin if `tuning.pinned` is false."""

    tuning: _Tuning

    @property
    def file_name(self) -> str:
        return digest(self.tuning.key.without_kernel()) + _PIN_SUFFIX


def digest(key: Key) -> str:
    return hashlib.sha256(json.dumps(astuple(key)).encode()).hexdigest()[:24]


def host_id(store: Store) -> str:
    """Return the name of this daemon's report. A host may have several stores, each with a daemon."""
    name = quote(socket.gethostname(), safe="", errors="replace").lstrip(".")
    return f"{name}-{hashlib.sha256(os.fsencode(store.folder)).hexdigest()[:8]}"


@dataclass(frozen=True)
class Seen:
    """A file's last good content."""

    content: SharedFile
    changed_at: float  # by this host's monotonic clock, because the writer's clock may be wrong


class SharedFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Raise unless the folder exists. Making it would hide a mount that is missing."""
        self.path = Path(os.path.expanduser(path))
        if not os.fspath(path) or not os.path.isdir(self.path):
            raise KogtuneError(f"the shared folder {os.fspath(path)!r} is not a folder; make it, or mount it")
        self._stamps: dict[str, object] = {}
        self._seen: dict[str, Seen] = {}

    def write(self, content: SharedFile) -> None:
        try:
            write_atomically(self.path / content.file_name, content.model_dump_json(indent=1).encode(), durable=True)
        except OSError as error:
            raise KogtuneError(f"can't write in the shared folder {self.path} ({error.strerror})") from None

    def read(self) -> list[Seen]:
        """Return each file's last good content. Only changed files are parsed, so a bad one warns once."""
        try:
            names = [it.name for it in self.path.iterdir() if it.name.endswith((_HOST_SUFFIX, _PIN_SUFFIX))]
        except OSError as error:
            raise KogtuneError(f"can't read the shared folder {self.path} ({error.strerror})") from None
        if len(names) > MAX_FILES:
            raise KogtuneError(f"{self.path} has over {MAX_FILES:,} reports and pins; remove those of former hosts")
        earlier, self._stamps = self._stamps, {it: self._stamp(it) for it in sorted(names) if not it.startswith(".")}
        for name, stamp in self._stamps.items():
            if stamp and stamp != earlier.get(name):
                self._reread(name)
        self._seen = {name: self._seen[name] for name in self._stamps if name in self._seen}
        return list(self._seen.values())

    def _stamp(self, name: str) -> object:
        try:
            status = (self.path / name).stat()
        except OSError:  # it is being replaced, or has just been removed
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def _reread(self, name: str) -> None:
        try:
            content = _parsed(self.path / name)
        except (OSError, ValueError, RecursionError) as error:
            log.warning("Skipped %s: %s.", printable(str(self.path / name)), printable(_cause(error)))
        else:
            if name not in self._seen or self._seen[name].content != content:
                self._seen[name] = Seen(content, time.monotonic())


def _parsed(path: Path) -> SharedFile:
    if not stat.S_ISREG((status := path.stat()).st_mode) or status.st_size > MAX_BYTES:
        raise ValueError(f"it is not a plain file of at most {MAX_BYTES >> 20} MiB")
    kind = HostReport if path.name.endswith(_HOST_SUFFIX) else FleetPin
    content = kind.model_validate(json.loads(path.read_bytes()))
    if content.file_name != path.name:  # as sync tools name the loser of a conflict
        raise ValueError(f"it is a copy of {content.file_name}")
    return content


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return "it is not JSON, or is only half written"
    if not isinstance(error, ValidationError):
        return getattr(error, "strerror", None) or first_line(error)
    fault = error.errors()[0]
    if fault["loc"] == ("format",):
        return "its format needs a newer kogtune"
    return f"bad {'.'.join(map(str, fault['loc'])) or 'content':.80} ({fault['msg']:.200})"
