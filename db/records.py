"""The records that the store keeps. Their field names are column names, so they must not be renamed."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from typing import Any, Generic, Literal, Self, TypeVar

Parameters = Mapping[str, int | str | bool]
Record = TypeVar("Record")
Outcome = Literal["ok", "wrong", "crashed", "hung", "uncompilable"]
Origin = Literal["tuned", "import", "shipped", "rollback", "pin", "release"]

# The longest context in each range. A model is tuned separately for each range.
CONTEXT_RANGES = {"1k": 1024, "8k": 8192, "long": float("inf")}
ANY_CONTEXT = "any"  # the context range of a key with `max_batch` above 1, as a batch mixes all lengths
_FORMAT_NAME = re.compile(r'"((?:fp8|int4|mxfp4)-[a-z0-9-]+)"')
_EXPERTS = re.compile(r'"experts": \{"count": (\d+), "top_k": (\d+)')


class StoreError(Exception):
    """The store or an export can't be read or written. The file is left unchanged."""


def utc_now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


def context_range(context: int) -> str:
    return next(name for name, last in CONTEXT_RANGES.items() if context <= last)


@dataclass(frozen=True)
class Key:
    """Identifies a tuning by everything that decides a config's speed. The store only compares these values."""

    architecture: str
    hardware: str
    model: str
    dtype: str
    context_range: str
    backend: str
    kernel: str  # the kernel version
    lanes: str = ""  # how the tensor-parallel ranks are spread over devices; empty for one rank
    max_batch: int = 1  # the sequences that share a step of the kernel

    @property
    def is_batched(self) -> bool:
        return self.max_batch > 1

    @property
    def quantization(self) -> str | None:
        """Return the formats that `model` names, such as `int4-g128-bf16`, or None if no weights are quantised.

        This is for display. It doesn't parse `model`, which in an imported key may be any text.
        """
        return "+".join(sorted(set(_FORMAT_NAME.findall(self.model)))) or None

    @property
    def experts(self) -> str | None:
        """Return the routing that `model` names, such as `8 of 128 experts`, or None. This too is for display."""
        return f"{found[2]} of {found[1]} experts" if (found := _EXPERTS.search(self.model)) else None

    @property
    def scope(self) -> str:
        """Return the requests that the key is for, in words."""
        return f"a batch of {self.max_batch}" if self.is_batched else f"the context range {self.context_range}"

    def without_kernel(self) -> "Key":
        """Return the key without its kernel version, so pins survive upgrades."""
        return replace(self, kernel="")


@dataclass(frozen=True)
class Trial:
    """One config that a search tried, and its result."""

    config: Parameters
    context: int
    outcome: Outcome
    tokens_per_s: float | None = None
    detail: str = ""


@dataclass(frozen=True)
class Tuning:
    """The winner of a search: the fastest config found for a key, and how it was measured."""

    key: Key
    config: Parameters
    context: int  # of each sequence
    tokens_per_s: float  # of all `key.max_batch` sequences together
    default_tokens_per_s: float | None  # None if the default config failed
    driver: str | None
    model_name: str | None = None  # as given to the tuner; for display only, and not part of the key
    devices: tuple[str, ...] = ()  # the UUID of each rank's device
    layers: int | None = None  # set if the search timed only this many of the model's layers
    origin: Origin = "tuned"
    pinned: bool = False
    measured_at: datetime = field(default_factory=utc_now, compare=False)

    def with_origin(self, origin: Origin, pinned: bool = False) -> Self:
        """Return a copy of this measurement with another origin, to be stored as a new row."""
        return replace(self, origin=origin, pinned=pinned)

    @property
    def whole_tokens_per_s(self) -> float | None:
        """Return the speed that an engine should reach, or None if only some of the layers were timed."""
        return None if self.layers else self.tokens_per_s

    @property
    def reply_tokens_per_s(self) -> float:
        """Return the speed of each sequence in the timed batch."""
        return self.tokens_per_s / self.key.max_batch

    def is_timed_like(self, other: "Tuning") -> bool:
        """Return whether the two speeds are comparable: timed at the same context and number of layers."""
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
    """One device's probe results as JSON, with the hardware key and driver that they are stored under."""

    hardware: str
    driver: str | None
    result: dict[str, Any]
    recorded_at: datetime


@dataclass(frozen=True)
class Dated(Generic[Record]):
    """A record and the time when it was stored."""

    recorded_at: datetime  # UTC
    record: Record
