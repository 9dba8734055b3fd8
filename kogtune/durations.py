"""Lengths of time, as people write them."""

import math
import re

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def seconds(text: str) -> float:
    """A duration such as 90, 90s, 1.5m, 1h30m or 30d."""
    part = r"\s*(\d+(?:\.\d+)?)\s*([smhd]|$)"
    parts = re.findall(part, text.lower()) if re.fullmatch(rf"(?:{part})+\s*", text.lower()) else []
    total = sum(float(number) * _SECONDS[unit or "s"] for number, unit in parts)
    if not 0 < total < math.inf:
        raise ValueError(f"{text!r} is not a duration such as 90s, 5m, 1h or 30d")
    return total


def roughly(count_s: float) -> str:
    """In the largest unit of which there are two or more."""
    unit = next((unit for unit, size in _SECONDS.items() if count_s >= 2 * size), "s")
    return f"{count_s / _SECONDS[unit]:.0f}{unit}"
