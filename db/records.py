"""What the store keeps."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from typing import Any, Generic, Literal, Self, TypeVar

Parameters = Mapping[str, int | str | bool]
Record = TypeVar("Record")
Outcome = Literal["ok", "wrong", "crashed", "hung", "uncompilable"]
Origin = Literal["tuned", "import", "shipped", "rollback", "pin", "release"]

# A context range is named by its last length. The final range has no end.
CONTEXT_RANGES = {"1k": 1024, "8k": 8192, "long": float("inf")}


class StoreError(Exception):
    """The store, or a file of exports, can't be read or written. It is as it was."""


def utc_now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


def context_range(context: int) -> str:
    return next(name for name, last in CONTEXT_RANGES.items() if context <= last)


@dataclass(frozen=True)
class Key:
    """What decides a config's speed. The store only compares these strings."""

    architecture: str
    hardware: str
    model: str
    dtype: str
    context_range: str
    backend: str
    kernel: str
    lanes: str = ""  # how the model is spread over devices; empty for one

    def but_for_kernel(self) -> "Key":
        """What a pin holds for, so that it outlasts an upgrade."""
        return replace(self, kernel="")


@dataclass(frozen=True)
class Trial:
    config: Parameters
    context: int
    outcome: Outcome
    tokens_per_s: float | None = None
    detail: str = ""


@dataclass(frozen=True)
class Tuning:
    key: Key
    config: Parameters
    context: int
    tokens_per_s: float
    default_tokens_per_s: float | None  # None if the default config failed
    driver: str | None
    model_name: str | None = None  # as it was given to the tuner; for people to read, and no part of the key
    devices: tuple[str, ...] = ()  # the UUID of each shard's device
    layers: int | None = None  # if it was searched and timed on fewer than the model has
    origin: Origin = "tuned"
    pinned: bool = False
    measured_at: datetime = field(default_factory=utc_now, compare=False)

    def restated(self, origin: Origin, pinned: bool = False) -> Self:
        """The same measurement, as a new row."""
        return replace(self, origin=origin, pinned=pinned)

    @property
    def whole_tokens_per_s(self) -> float | None:
        """The speed that an engine should see, unless it was timed on fewer layers."""
        return None if self.layers else self.tokens_per_s

    def is_timed_like(self, other: "Tuning") -> bool:
        return (self.context, self.layers) == (other.context, other.layers)

    def to_row(self) -> dict[str, Any]:
        row = vars(self.key) | vars(self) | {"config": json.dumps(dict(self.config)), "devices": list(self.devices)}
        del row["key"]
        return row

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        """Build a tuning from a row whose config is already parsed. A field that the row lacks takes its default."""
        rest = {it.name: row[it.name] for it in fields(cls) if it.name in row}
        rest["devices"] = tuple(row["devices"] or ())
        return cls(Key(**{it.name: row[it.name] for it in fields(Key) if it.name in row}), **rest)


@dataclass(frozen=True)
class StoredProbe:
    hardware: str
    driver: str | None
    result: dict[str, Any]
    recorded_at: datetime


@dataclass(frozen=True)
class Dated(Generic[Record]):
    recorded_at: datetime  # UTC
    record: Record
