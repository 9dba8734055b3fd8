"""Writes tool calls as each format's models do."""

import json
import re

import pytest

from kogtune.server.tools.formats.gemma import Gemma
from kogtune.server.tools.formats.granite import Granite
from kogtune.server.tools.formats.harmony import Harmony
from kogtune.server.tools.formats.hermes import Hermes
from kogtune.server.tools.formats.llama3 import Llama3
from kogtune.server.tools.formats.mistral import Mistral
from kogtune.server.tools.formats.qwen_xml import QwenXml
from kogtune.server.tools.registry import FORMATS


def as_json(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


def as_xml(name, arguments):
    """Write a call as Qwen3.5's template does: lists and objects as JSON, and the rest as Python prints it."""
    values = {key: json.dumps(it) if isinstance(it, dict | list) else it for key, it in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def as_gemma(name, arguments):
    return f"<|tool_call>call:{name}{_gemma_value(arguments)}<tool_call|>"


def _gemma_value(value):
    """Write a value as Gemma 4's template does, but quote the keys that it would leave ambiguous."""
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    if isinstance(value, list):
        return f"[{','.join(map(_gemma_value, value))}]"
    if not isinstance(value, dict):
        return json.dumps(value)
    keys = {key: key if re.fullmatch(r"[\w-]+", key) else _gemma_value(key) for key in sorted(value, key=str.lower)}
    return "{" + ",".join(f"{written}:{_gemma_value(value[key])}" for key, written in keys.items()) + "}"


WRITERS = {
    "gemma": (Gemma(), lambda calls: "".join(as_gemma(*it) for it in calls)),
    "granite": (Granite(), lambda calls: f"<|tool_call|>[{', '.join(as_json(*it) for it in calls)}]"),
    "hermes": (Hermes(), lambda calls: "\n".join(f"<tool_call>\n{as_json(*it)}\n</tool_call>" for it in calls)),
    "hermes-list": (Hermes(), lambda calls: f"<tool_call>[{', '.join(as_json(*it) for it in calls)}]</tool_call>"),
    "llama3": (Llama3(), lambda calls: "; ".join(as_json(*it, "parameters") for it in calls)),
    "mistral-list": (Mistral(), lambda calls: f"[TOOL_CALLS] [{', '.join(as_json(*it) for it in calls)}]"),
    "mistral": (Mistral(), lambda calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(it)}" for name, it in calls)),
    "xml": (QwenXml(), lambda calls: "\n".join(as_xml(*it) for it in calls)),
}
each_writer = pytest.mark.parametrize(("tool_format", "write"), WRITERS.values(), ids=WRITERS)
each_format = pytest.mark.parametrize("tool_format", FORMATS, ids=lambda it: type(it).__name__)
# Harmony's replies have headers and at most one call, so its grammar has tests of its own.
each_format_among_text = pytest.mark.parametrize(
    "tool_format", [it for it in FORMATS if not isinstance(it, Harmony)], ids=lambda it: type(it).__name__
)
