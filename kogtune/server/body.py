"""The base of every protocol's request bodies. A field is implemented, ignored, or refused if the answer needs it."""

import logging
import threading
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from kogtune.engine.errors import KogtuneError
from kogtune.engine.sampling.params import SamplingParams
from kogtune.server.errors import ApiError
from kogtune.server.nesting import load_json

log = logging.getLogger("kogtune")

MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
MAX_ITEMS = 1 << 15  # messages or tools; each is validated, so this bounds the time that a refusal takes
_MOST_FAULTS_NAMED = 50
_MOST_WARNINGS, _LONGEST_NAME = 100, 100
_UNIMPLEMENTED = "this isn't implemented, and could change the answer; leave it out"
# A protocol has its own form for logprobs, so its body validates those.
_SAMPLING_FIELDS = [it.name for it in fields(SamplingParams) if not it.name.endswith("logprobs")]

Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]


class Fields(BaseModel):
    """An object inside a body. It ignores unknown fields, since clients send messages back with fields of their own."""

    model_config = ConfigDict(strict=True, extra="ignore")


class Body(Fields):
    """A request's body. A null counts as a field left out, and an unknown field is ignored with a warning."""

    # The protocol's fields that can't change the answer.
    ignored: ClassVar[frozenset[str]] = frozenset()
    # Its fields that could. Each is refused, except with one of the values at which it has no effect.
    unimplemented: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @classmethod
    def load(cls, content: bytes) -> Self:
        """Raise one error that names every bad field, so that a client's author needn't find them one at a time."""
        return cls.from_object(load_object(content))

    @classmethod
    def from_object(cls, given: dict[str, Any]) -> Self:
        """Like `load`, for what `load_object` returned."""
        known = cls.model_fields.keys() | cls.ignored
        others = [name for name in given if name not in known]
        _unknown_fields.warn_of(name for name in others if name not in cls.unimplemented)
        refused = [name for name in others if name in cls.unimplemented and not cls._is_neutral(name, given[name])]
        faults = [(name, _UNIMPLEMENTED) for name in refused]
        try:
            body = cls.model_validate(given)
        except ValidationError as error:
            for fault in error.errors(include_input=False, include_url=False, include_context=False):
                param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])
                faults.append((param[1:_LONGEST_NAME] or "body", fault["msg"].removeprefix("Value error, ")))
        if faults:
            raise ApiError(400, _listed(faults), faults[0][0], "unsupported_parameter" if refused else None)
        return body

    def sampling_params(self, **more: Any) -> SamplingParams:
        """Return the body's fields that `SamplingParams` has under the same names, together with `more`."""
        return SamplingParams(**{name: getattr(self, name, None) for name in _SAMPLING_FIELDS} | more)

    @field_validator(*_SAMPLING_FIELDS, check_fields=False)
    @classmethod
    def _is_in_range(cls, value: Any, field: ValidationInfo) -> Any:
        try:
            SamplingParams(**{str(field.field_name): value})
        except KogtuneError as error:
            raise ValueError(str(error)) from None
        return value

    @classmethod
    def _is_neutral(cls, name: str, value: object) -> bool:
        # Python has 0 == False, but a count of 0 may ask for something.
        return any(it == value and isinstance(it, bool) == isinstance(value, bool) for it in cls.unimplemented[name])


class _UnknownFields:
    """Warns once of each name. Clients choose the names, so their number and length are bounded."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._lock = threading.Lock()

    def warn_of(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in (it[:_LONGEST_NAME] for it in names):
                if len(self._seen) == _MOST_WARNINGS:
                    return
                if name not in self._seen:
                    self._seen.add(name)
                    log.warning("Ignoring the unknown request field %a.", name)


_unknown_fields = _UnknownFields()


def load_object(content: bytes) -> dict[str, Any]:
    """Return a body's fields, without those that are null."""
    try:
        given = load_json(content)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ApiError(400, "the body must be a JSON object")
    return {name: _whole(value) for name, value in given.items() if value is not None}


def _whole(value: object) -> object:
    """Turn 3.0 into 3, since JSON doesn't tell them apart."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(faults: list[tuple[str, str]]) -> str:
    """Return one line for each cause, with all the fields that have it."""
    alike: dict[str, list[str]] = {}
    for param, cause in faults[:_MOST_FAULTS_NAMED]:
        alike.setdefault(cause, []).append(param)
    more = [f"and {len(faults) - _MOST_FAULTS_NAMED:,} more"] * (len(faults) > _MOST_FAULTS_NAMED)
    return "\n".join([f"{', '.join(params)}: {cause}" for cause, params in alike.items()] + more)
