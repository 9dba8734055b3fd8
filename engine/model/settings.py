"""Reads and validates single values in a checkpoint's JSON files.

Loosely typed values are converted: `7.0` and `"7"` become 7, and `"false"` becomes False.
"""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from kogtune.engine.errors import KogtuneError

log = logging.getLogger("kogtune")

Config = Mapping[str, Any]

GENERATION_FILE = "generation_config.json"
MAX_COUNT = 1 << 30


def _reject_bool(value: object) -> object:
    """Replace a bool with None, which fails validation. pydantic would otherwise read `true` as 1."""
    return None if isinstance(value, bool) else value


Whole = Annotated[int, BeforeValidator(_reject_bool)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_reject_bool)]
_POSITIVE = Annotated[Number, Field(gt=0)]

_adapter = cache(TypeAdapter[Any])


def typed(config: Config, key: str, kind: Any, wanted: str, default: Any = None, file: str = "config.json") -> Any:
    """Return `config[key]` as the type `kind`, or raise an error that it must be `wanted`. A null counts as absent."""
    value = default if config.get(key) is None else config[key]
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError:
        raise KogtuneError(f"{key} in {file} must be {wanted}, not {value!r:.80}") from None


def count(config: Config, key: str, default: int | None = None, least: int = 1, most: int = MAX_COUNT) -> int:
    return int(typed(config, key, _whole_between(least, most), f"a whole number from {least} to {most}", default))


def positive(config: Config, key: str, default: float | None = None) -> float:
    return float(typed(config, key, _POSITIVE, "a positive number", default))


def flag(config: Config, key: str, default: bool | None = None, file: str = "config.json") -> bool:
    return bool(typed(config, key, bool, "true or false", default, file))


def layer_types(config: Config, layers: int, supported: Collection[str]) -> list[str]:
    """Return each layer's type, or an empty list if the config has no `layer_types`."""
    kinds = config.get("layer_types") or []
    if not isinstance(kinds, list) or len(kinds) not in (0, layers):
        raise KogtuneError(f"layer_types in config.json must list {layers} layers")
    for kind in kinds:
        if kind not in supported:
            raise KogtuneError(f"layers of type {kind!r} aren't supported")
    return kinds


@contextmanager
def ignoring_bad_value() -> Iterator[None]:
    """Turn a `KogtuneError` into a warning. Use this for settings that the model can run without."""
    try:
        yield
    except KogtuneError as error:
        log.warning("Ignoring one of the checkpoint's settings: %s.", error)


@cache
def _whole_between(least: int, most: int) -> Any:
    return Annotated[Whole, Field(ge=least, le=most)]
