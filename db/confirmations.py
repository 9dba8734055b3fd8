"""Keeps an unfinished confirmation in a small JSON file beside the store, so that the next run can finish it."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, PositiveFloat, field_validator

from kogtune.db.file import write_atomically
from kogtune.db.records import Key, StoreError
from kogtune.db.store import Store

_LIFETIME_S = 86400  # older timings may not describe the device any more


class Confirmation(BaseModel):
    """The finalists, the config in use first, and the timings so far."""

    finalists: list[dict[str, bool | int | str]]
    context: int
    layers: int | None = None  # of the stand-in that is timed, if any
    devices: tuple[str, ...] = ()  # the UUIDs of those that made the timings
    timings: list[tuple[int, PositiveFloat | None]] = []  # each run's finalist and its tokens/s, or None if it failed
    rejected: list[int] = []  # the finalists that failed the winner's check

    @field_validator("finalists")
    @classmethod
    def _require_distinct(cls, finalists: list[dict[str, object]]) -> list[dict[str, object]]:
        if len({frozenset(config.items()) for config in finalists}) < len(finalists):
            raise ValueError("a finalist is listed twice")
        return finalists


def confirmations_folder(store: Store) -> Path:
    return store.folder / "confirmations"


class ConfirmationFile:
    """The unfinished confirmation of one key's tuning."""

    def __init__(self, store: Store, key: Key) -> None:
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
        self._store, self._path = store, confirmations_folder(store) / f"{name}.json"

    def read(self) -> Confirmation | None:
        """Return None if the file is missing, damaged or old. The confirmation then starts again."""
        with suppress(OSError, ValueError):
            if time.time() - self._path.stat().st_mtime < _LIFETIME_S:
                return Confirmation.model_validate_json(self._path.read_bytes())
        return None

    def write(self, confirmation: Confirmation) -> None:
        self._store.before_storing()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, confirmation.model_dump_json().encode())
        except OSError as error:
            raise StoreError(f"can't write {self._path} ({error.strerror})") from None

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
