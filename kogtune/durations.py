"""Parse and format durations such as 90s and 1h30m."""

import math
import re

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = re.compile(r"(\d++(?:\.\d++)?)\s*+([smhdSMHD]?)\s*+")
_WHOLE = re.compile(f"(?:{_PART.pattern})++")


def seconds(text: str) -> float:
    """Parse a duration such as 90, 90s, 1.5m, 1h30m or 30d. Raise ValueError if it is invalid or ambiguous."""
    parts = _PART.findall(text) if _WHOLE.fullmatch(text.strip()) else []
    units = "".join(unit for _, unit in parts)
    if len(units) < len(parts) > 1:
        raise ValueError(f"{text!r} is ambiguous; give every number a unit, as in 1h30m")
    if "M" in units and not {"h", "s"} & set(units.lower()):
        raise ValueError(f"{text!r} is ambiguous; write m for minutes, or 30d for a month")
    total = sum(float(number) * _SECONDS[unit.lower() or "s"] for number, unit in parts)
    if not 0 < total < math.inf:
        raise ValueError(f"{text!r:.80} is not a duration such as 90s, 5m, 1h or 30d")
    return total


def roughly(count_s: float) -> str:
    """Format seconds as a whole number of the largest unit that fits at least twice, such as 90m or 3d."""
    unit = next((unit for unit, size in _SECONDS.items() if count_s >= 2 * size), "s")
    return f"{count_s / _SECONDS[unit]:.0f}{unit}"
