"""Validates a chat request's `tools`, and reads its `tool_choice`."""

from typing import Any

from kogtune.server.tools.choice import Tool, ToolChoice


def checked_tool(tool: Tool) -> Tool:
    """Validate a tool, and return it unchanged, since the chat template prints it."""
    _name(tool)
    return tool


def read_tool_choice(choice: object, tools: list[Tool], parallel: bool = True) -> tuple[list[Tool], ToolChoice]:
    """Return the tools that the model is shown and how it may call them, or raise ValueError."""
    match choice:
        case "none":
            return [], ToolChoice()
        case "auto":
            return tools, ToolChoice(parallel=parallel)
        case "required":
            if not tools:
                raise ValueError("a call is required, but there is no tool to call")
            return tools, ToolChoice(required=True, parallel=parallel)
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            return read_tool_choice(mode, _named(allowed, tools), parallel)
        case {"function": {"name": str(name)}} if isinstance(choice, dict):
            _named([{"type": "function"} | choice], tools)
            return tools, ToolChoice(name=name)
    raise ValueError('it must be "none", "auto", "required", a function with its name, or allowed_tools')


def _named(wanted: list[Any], tools: list[Tool]) -> list[Tool]:
    names = set(map(_name, wanted))
    if missing := names - set(map(_name, tools)):
        raise ValueError(f"there is no tool named {min(missing)[:100]!r}")
    return [tool for tool in tools if _name(tool) in names]


def _name(tool: object) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    raise ValueError('a tool must be like {"type": "function", "function": {"name": "..."}}')
