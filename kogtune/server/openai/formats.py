"""The fields that constrain a reply: OpenAI's `response_format` and vLLM's `structured_outputs`."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from kogtune.engine.structured.constraints import Constraint
from kogtune.server.body import Fields
from kogtune.server.nesting import load_json


class JsonSchema(Fields):
    """The schema is enforced whatever `strict` says."""

    content: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError('the type json_schema needs "json_schema": {"name": "...", "schema": {...}}')
        return self

    def constraint_maker(self) -> Callable[[], Constraint] | None:
        if self.type == "json_schema" and self.json_schema and self.json_schema.content is not None:
            return partial(Constraint.json_schema, self.json_schema.content)
        return None if self.type == "text" else Constraint.json_object


def _loaded(schema: object) -> object:
    """vLLM also takes a schema as JSON text, which may be a file's, with its BOM."""
    return load_json(schema.removeprefix("\ufeff")) if isinstance(schema, str) else schema


class StructuredOutputs(Fields):
    model_config = ConfigDict(extra="allow")

    json_schema: Annotated[dict[str, Any] | None, BeforeValidator(_loaded)] = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = Field(None, fail_fast=True)
    grammar: str | None = None

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        if options := [name for name, value in (self.model_extra or {}).items() if value]:
            raise ValueError(f"{options[0][:100]!r} isn't implemented")
        if len(self._makers()) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self

    def constraint_maker(self) -> Callable[[], Constraint]:
        return self._makers()[0]

    def _makers(self) -> list[Callable[[], Constraint]]:
        kinds: list[tuple[Callable[[Any], Constraint], object]] = [
            (Constraint.json_schema, self.json_schema),
            (Constraint.regex, self.regex),
            (Constraint.choice, self.choice),
            (Constraint.grammar, self.grammar),
        ]
        makers: list[Callable[[], Constraint]] = [partial(make, given) for make, given in kinds if given is not None]
        return [*makers, Constraint.json_object] if self.json_object else makers
