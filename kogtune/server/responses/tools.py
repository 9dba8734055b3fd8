"""A Responses request's `tools` and `tool_choice`, and their equivalents in chat completions."""

from typing import Annotated, Any, Literal

from kogtune.server.blocks.tagged import by_type
from kogtune.server.body import Fields
from kogtune.server.tools.choice import Tool


class FunctionTool(Fields):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def for_template(self) -> Tool:
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function | ({"strict": True} if self.strict else {})}


AnyTool = Annotated[FunctionTool, by_type("tools", {"function": FunctionTool})]


def chat_tool_choice(choice: object) -> object:
    """Return the choice as chat completions write it, or raise ValueError if it is of a hosted tool."""
    match choice:
        case {"type": "function", "name": name}:
            return {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            return {
                "type": "allowed_tools",
                "allowed_tools": {"mode": mode, "tools": list(map(chat_tool_choice, tools))},
            }
        case {"type": str(kind)} if kind not in ("function", "allowed_tools"):
            raise ValueError(f"tools of type {kind[:100]!r} aren't supported here; use function")
    return choice
