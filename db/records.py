"""What the store keeps."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Generic, Literal, TypeVar

Parameters = Mapping[str, int | str | bool]
Record = TypeVar("Record")
Outcome = Literal["ok", "wrong", "crashed", "hung", "uncompilable"]

# A context range is named by its last length. The final range has no end.
CONTEXT_RANGES = {"1k": 1024, "8k": 8192, "long": float("inf")}


class StoreError(Exception):
    """The store can't be read or written. The file is as it was."""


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


@dataclass(frozen=True)
class Dated(Generic[Record]):
    recorded_at: datetime  # UTC
    record: Record
