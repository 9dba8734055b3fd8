"""Which of a request's tools the model may or must call."""

from dataclasses import dataclass
from typing import Any

Tool = dict[str, Any]  # as chat templates take it: {"type": "function", "function": {"name": ...}}


@dataclass(frozen=True)
class ToolChoice:
    """The default is `auto`. A request whose choice is `none` has no tools."""

    required: bool = False  # the reply must call a tool
    name: str | None = None  # the reply must be one call of this tool
    parallel: bool = True  # the reply may have several calls

    @property
    def is_forced(self) -> bool:
        return self.required or self.name is not None

    @property
    def allows_several(self) -> bool:
        return self.parallel and self.name is None
