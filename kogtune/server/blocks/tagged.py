"""Validates objects whose `type` field says which model they follow."""

from collections.abc import Mapping

from pydantic import BeforeValidator, PlainValidator

from kogtune.server.body import Fields


def by_type(noun: str, models: Mapping[str, type[Fields]], default: str | None = None) -> PlainValidator:
    """Return a validator that refuses any other type by name. Unlike a pydantic union, it reports the real path."""

    def validate(given: object) -> Fields:
        kind = (given.get("type") or default) if isinstance(given, dict) else None
        if not isinstance(kind, str):
            raise ValueError('it must be an object with a "type"')
        if kind not in models:
            raise ValueError(f"{noun} of type {kind[:100]!r} aren't supported here; use {' or '.join(models)}")
        return models[kind].model_validate(given)

    return PlainValidator(validate)


def text_as(kind: str) -> BeforeValidator:
    """Return a validator that reads a string as a list of one text block of this type."""
    return BeforeValidator(lambda given: [{"type": kind, "text": given}] if isinstance(given, str) else given)
