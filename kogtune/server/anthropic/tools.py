"""A Messages request's `tools` and `tool_choice`, and their equivalents in chat completions."""

from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from kogtune.server.blocks.tagged import by_type
from kogtune.server.body import Fields
from kogtune.server.openai.tool_choice import read_tool_choice
from kogtune.server.tools.choice import Tool, ToolChoice


class CustomTool(Fields):
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[Any] | None = None
    strict: bool | None = None
    eager_input_streaming: bool | None = None

    def for_template(self) -> Tool:
        function = {"name": self.name, "description": self.description or "", "parameters": self.input_schema}
        optional = {"input_examples": self.input_examples, "strict": self.strict}
        return {"type": "function", "function": function | {key: it for key, it in optional.items() if it}}


AnyTool = Annotated[CustomTool, by_type("tools", {"custom": CustomTool}, default="custom")]


class Choice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="after")
    def _has_its_name(self) -> Self:
        if self.type == "tool" and self.name is None:
            raise ValueError('the type tool needs a "name"')
        return self

    def among(self, tools: list[CustomTool]) -> tuple[list[Tool], ToolChoice]:
        """Return the tools that the model is shown and how it may call them, or raise ValueError."""
        choice = {"any": "required", "tool": {"function": {"name": self.name}}}.get(self.type, self.type)
        return read_tool_choice(choice, [tool.for_template() for tool in tools], not self.disable_parallel_tool_use)
