"""Reads single values of a `config.json`, and says what is wrong with one."""

import math
from collections.abc import Mapping
from typing import Any

from kogtune.engine.errors import KogtuneError

Config = Mapping[str, Any]

_MAX_COUNT = 1 << 30


def count(config: Config, key: str, default: int | None = None, least: int = 1, most: int = _MAX_COUNT) -> int:
    value: Any = default if config.get(key) is None else config[key]
    if type(value) not in (int, float) or not least <= value <= most or value != int(value):
        raise KogtuneError(f"{key} in config.json must be a whole number from {least} to {most}, not {value!r}")
    return int(value)


def positive(config: Config, key: str) -> float:
    value = config.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise KogtuneError(f"{key} in config.json must be a positive number, not {value!r}")
    return float(value)


def flag(config: Config, key: str, default: bool | None = None) -> bool:
    if not isinstance(value := config.get(key, default), bool):
        raise KogtuneError(f"{key} in config.json must be true or false, not {value!r}")
    return value
