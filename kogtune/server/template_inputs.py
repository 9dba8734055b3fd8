"""Converts what every protocol sends into what chat templates take."""

from contextlib import suppress
from typing import Any

from kogtune.server.nesting import load_json


def parsed_arguments(arguments: object) -> object:
    """Parse a past call's arguments into an object, as templates expect. Any other text stays text."""
    if isinstance(arguments, str) and arguments:
        with suppress(ValueError):
            if isinstance(parsed := load_json(arguments) or {}, dict):
                return parsed
    return arguments or {}


def effort_variables(effort: str | None) -> dict[str, Any]:
    """Return the template variables for a reasoning effort. A template reads one of the two, or neither."""
    return {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
