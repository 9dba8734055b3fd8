"""What a format of tool calls must provide."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from kogtune.server.tools.choice import Tool, ToolChoice
from kogtune.server.tools.history import Message
from kogtune.server.tools.parser import CallParser
from kogtune.server.tools.reader import Parsing
from kogtune.server.tools.rules import Rules
from kogtune.server.tools.schemas import Schema


class ToolFormat(ABC):
    """One way of writing calls. It has no state, so one instance serves every request."""

    # The format's tags, which may be special tokens. Once the reply has text, a call can begin only at one of them.
    markers: ClassVar[tuple[str, ...]]
    # Whether a broken call's text is searched for further calls. Parsing stays linear only if a marker in the wrong
    # place soon breaks a call, as it does in JSON.
    rereads_broken_calls: ClassVar[bool] = True

    @abstractmethod
    def is_used_by(self, template: str) -> bool:
        """Return whether the source of a chat template asks for this format."""

    @abstractmethod
    def read_calls(self, reply: CallParser) -> Parsing[None]:
        """Read the calls at the cursor, or raise `MismatchError`. Returning completes the call that is open."""

    @abstractmethod
    def calls_rule(self, rules: Rules) -> str:
        """Return the Lark for a reply that is only calls."""

    @abstractmethod
    def free_rule(self, rules: Rules) -> str:
        """Return the Lark for free text, in which anything that `read_calls` would take for a call is a valid one."""

    def arguments_rule(self, rules: Rules, schema: Schema) -> str:
        """Return the Lark for arguments that are valid for a schema, or raise ConstraintError."""
        return rules.json(schema)

    def answer_header(self, rules: Rules) -> str:
        """Return the Lark for the header of an answer, in a format whose rules write each message's header."""
        return ""

    def declared(self, tool: Tool) -> Tool:
        """Return a tool in the form that this format's chat templates require."""
        return tool

    def arranged(self, messages: list[Message]) -> list[Message]:
        """Return the messages in the form that this format's chat templates require."""
        return messages

    def new_call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def parser(self, tools: Sequence[Tool], choice: ToolChoice) -> CallParser:
        """Return a parser for one reply."""
        return CallParser(self, tools, choice)
