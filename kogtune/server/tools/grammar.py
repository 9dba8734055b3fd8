"""Turns a request's tools and its choice among them into a constraint on the reply."""

import json
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from kogtune.engine.errors import ConstraintError
from kogtune.engine.structured.compiler import GrammarCompiler
from kogtune.engine.structured.constraints import Constraint
from kogtune.engine.structured.isolated import TIME_LIMIT_S
from kogtune.server.tools.choice import Tool, ToolChoice
from kogtune.server.tools.format import ToolFormat
from kogtune.server.tools.rules import GAP, Rules
from kogtune.server.tools.schemas import Schema, closed, is_strict_tool, parameters_of

_NAME = "grammar for the tools"
_ANY_OBJECT = {"type": "object"}


def tool_constraint(
    tool_format: ToolFormat,
    compiler: GrammarCompiler,
    tools: Sequence[Tool],
    choice: ToolChoice,
    response: Constraint | None = None,
) -> Constraint | None:
    """Return what the reply must match, or None if it is free. Raise ConstraintError if that can't be enforced.

    `response` constrains an answer that isn't calls. This may compile grammars, so keep it off the event loop.
    """
    callable_tools = {it["function"]["name"]: it for it in tools if choice.name in (None, it["function"]["name"])}
    if choice.is_forced and not callable_tools:
        raise ConstraintError("a call is required, but the request has no such tool")
    strict = frozenset(name for name, tool in callable_tools.items() if is_strict_tool(tool))
    if not callable_tools or not (choice.is_forced or strict or response):
        return response
    schemas = {name: closed(parameters_of(tool)) for name, tool in callable_tools.items()}
    return _constraint(_Grammar(tool_format, compiler, choice, response), json.dumps(schemas), strict)


@dataclass(frozen=True)
class _Grammar:
    tool_format: ToolFormat
    compiler: GrammarCompiler
    choice: ToolChoice
    response: Constraint | None

    def checked(self, schemas: dict[str, Schema], enforced: Collection[str]) -> Constraint:
        """Return a constraint that compiles. The tools that aren't in `enforced` take any object."""
        rules = Rules(self.compiler.tokenizer, self.choice.allows_several)
        for name, schema in schemas.items():
            rules.arguments[name] = self.tool_format.arguments_rule(rules, schema if name in enforced else _ANY_OBJECT)
        header = self.tool_format.answer_header(rules)
        if self.choice.is_forced or self.response:
            # Whitespace after a call mustn't commit the model to another one.
            start = f"{rules.rule(self.tool_format.calls_rule(rules))} {GAP}"
            if self.response and not self.choice.is_forced:
                start += f" | {header} {rules.rule(self.response.expression)}"
        else:
            start = self.tool_format.free_rule(rules)
        lark = rules.lark(start)
        try:
            lark.encode()
        except UnicodeEncodeError:
            raise ConstraintError("a tool's name or schema is not valid Unicode") from None
        self.compiler.compile(constraint := Constraint(lark, _NAME, has_headers=bool(header)))
        return constraint


@lru_cache(maxsize=32)  # agents send the same tools with every request
def _constraint(grammar: _Grammar, schemas_json: str, strict: frozenset[str]) -> Constraint:
    schemas: dict[str, Schema] = json.loads(schemas_json)
    wanted = [name for name in schemas if name in strict or grammar.choice.is_forced]
    with suppress(ConstraintError):
        return grammar.checked(schemas, wanted)
    if grammar.response and not grammar.choice.is_forced:
        grammar.compiler.compile(grammar.response)

    # Find the schemas at fault. Only a strict tool's is a reason to refuse the request.
    usable, deadline = set(strict), time.monotonic() + TIME_LIMIT_S
    alone = _Grammar(grammar.tool_format, grammar.compiler, ToolChoice(required=True, parallel=False), None)
    for name in wanted:
        if time.monotonic() > deadline:
            break
        try:
            alone.checked({name: schemas[name]}, [name])
            usable.add(name)
        except ConstraintError as error:
            if name in strict:
                raise ConstraintError(f"the strict tool {name[:100]!r} can't be enforced: {error}") from None
    if usable != strict and len(usable) < len(wanted):
        with suppress(ConstraintError):
            return grammar.checked(schemas, usable)
    return grammar.checked(schemas, strict)
