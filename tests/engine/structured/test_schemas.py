"""Every reply to a JSON schema is valid for it, and a schema that can't be enforced is refused by name."""

import datetime
import decimal
import enum
import json
import pathlib
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from kogtune.engine.errors import ConstraintError
from kogtune.engine.structured.constraints import MAX_CHARACTERS, Constraint

NAMES = st.sampled_from(["a", "b", "é", 'q"', "a b", "$ref", "not", "\n", "\x01"])
COUNTS, BOUNDS = st.integers(0, 3), st.integers(-120, 120) | st.integers(-4000, 4000).map(lambda it: it / 16)
CONSTANTS = st.recursive(
    st.none() | st.booleans() | BOUNDS | st.text('ab"\\\n\x00\x7fé😀', max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=3,
)
PATTERNS = st.sampled_from(["^a+$", "^[0-9]{2}-x?$", '^"\\\\.$', "^(ab|é)*$", "^a|b$", "b", r"^\w\d$", r"^a\x01$"])


def keywords(kind, **optional):
    return st.fixed_dictionaries({"type": st.just(kind)}, optional=optional)


LEAVES = st.one_of(
    keywords("string", minLength=COUNTS, maxLength=COUNTS, pattern=PATTERNS),
    keywords("integer", minimum=BOUNDS, exclusiveMaximum=BOUNDS, multipleOf=st.integers(1, 7)),
    keywords("number", minimum=BOUNDS, maximum=BOUNDS, exclusiveMinimum=BOUNDS),
    keywords(["boolean", "null"], description=st.just("}\n%json {")),
    st.fixed_dictionaries({"enum": st.lists(CONSTANTS, min_size=1, max_size=3)}),
    st.fixed_dictionaries({"const": CONSTANTS}),
)


def containers(inner):
    several, closed = st.lists(inner, min_size=1, max_size=2), st.booleans() | inner
    return st.one_of(
        keywords("array", items=closed, prefixItems=several, minItems=COUNTS, maxItems=COUNTS),
        keywords(
            "object",
            properties=st.dictionaries(NAMES, inner, max_size=3),
            required=st.lists(NAMES, max_size=2, unique=True),
            additionalProperties=closed,
        ),
        keywords("object", patternProperties=st.dictionaries(PATTERNS, inner, max_size=1), minProperties=COUNTS),
        st.dictionaries(st.sampled_from(["anyOf", "oneOf", "allOf"]), several, min_size=1, max_size=1),
    )


SCHEMAS = st.builds(
    lambda root, shared: root | {"$defs": {"a/b": shared}},
    st.recursive(LEAVES | st.just({"$ref": "#/$defs/a~1b"}), containers, max_leaves=5),
    st.recursive(LEAVES, containers, max_leaves=2),
)


@settings(max_examples=150)
@given(SCHEMAS)
def test_a_reply_that_ends_is_valid_for_its_schema(walker, schema):
    try:
        walker.compiler.compile(constraint := Constraint.json_schema(schema))
    except ConstraintError:
        reject()
    for seed in range(4):
        if (tokens := walker.tokens(constraint, seed)) is not None:
            jsonschema.Draft202012Validator(schema).validate(json.loads(walker.text(tokens)))


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel):
    kind: Literal["branch", "fork"] = "branch"
    child: Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]


@pytest.mark.parametrize(
    "kind",
    [
        Branch,
        Annotated[Leaf | Branch, pydantic.Field(discriminator="kind")],
        Colour | None,
        dict[Colour, bool],
        dict[str, int],
        tuple[int, bool],
        Annotated[list[bool], pydantic.Field(min_length=1, max_length=2)],
        Annotated[float, pydantic.Field(ge=0, le=1)],
        datetime.date,
        datetime.datetime,
        datetime.time,
        decimal.Decimal,
        pathlib.Path,
        uuid.UUID,
        pydantic.UUID4,
        pydantic.SecretStr,
        pydantic.IPvAnyAddress,
        pydantic.PositiveInt,
    ],
    ids=lambda kind: str(kind)[:40],
)
def test_pydantic_accepts_the_replies_to_its_own_schemas(walker, kind):
    model = pydantic.create_model("Model", value=(kind, ...))
    for text in walker.texts(Constraint.json_schema(model)):
        model.model_validate_json(text)
        jsonschema.validate(json.loads(text), model.model_json_schema())


INTEGER = {"type": "integer"}
HAS_A = {"properties": {"a": INTEGER}}
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        ({"type": "object"}, ['{"a": [1, 2],"b":3}'], ['{"a":  1}', '{\n"a": 1}', " {}", "{} ", "{}{}", "[]"]),
        ({"type": "object", "x-guidance": {"whitespace_flexible": True}}, ["{}"], ["{ }"]),
        (HAS_A, ['{"a":1}', "{}"], ['{"a":1,"b":2}']),
        ({"properties": {"a": {"items": HAS_A}}}, ['{"a":[{}]}'], ['"a"', '{"a":"b"}', '{"a":["b"]}']),
        ({"type": "string", "maxLength": 1.0}, ['"a"'], ['"ab"']),
        (HAS_A | {"required": ["b"]}, ['{"a":1,"b":2}'], ['{"a":1}']),
        ({"allOf": [HAS_A, {"properties": {"b": INTEGER}}]}, ['{"a":1,"b":2}'], ['{"b":"x"}']),
        (HAS_A | {"additionalProperties": True}, ['{"a":1,"b":"x"}'], ['{"a":1,"a":"x"}', r'{"a":1,"\u0061":"x"}']),
        ({"const": "a\x01"}, [r'"a\u0001"'], ['"a"']),
        ({"$schema": DRAFT_4, "const": 1}, ["1"], ["2"]),
        ({"$schema": DRAFT_7, "items": [INTEGER], "additionalItems": False}, ["[1]"], ["[true]", "[1,1]"]),
        ({"prefixItems": [INTEGER], "additionalItems": True}, ["[1,true]"], ["[true]"]),
        ({"type": "integer", "maximum": 2**63 - 1}, ["9007199254740991"], [str(2**63)]),
        ({"type": "array", "maxItems": 10**18, "uniqueItems": False}, ["[1,1]"], ["1"]),
        ({"type": "string", "format": "date"}, ['"2024-02-29"', '"2000-02-29"'], ['"2023-02-29"', '"1900-02-29"']),
        ({"type": "object", "propertyNames": {"type": "string"}}, ['{"a":1}'], ["1"]),
        ({"anyOf": [{"not": {}}, INTEGER]}, ["1"], ["null"]),
        ({"$ref": "#/components/A", "components": {"A": INTEGER}, "$defs": {"B": {"not": INTEGER}}}, ["1"], ["[]"]),
    ],
)
def test_a_schema_allows_only_what_it_should(walker, schema, allowed, forbidden):
    constraint = Constraint.json_schema(schema)
    assert [text for text in [*allowed, *forbidden] if walker.accepts(constraint, text)] == allowed


def chain(length, link, last=INTEGER):
    """Return a schema whose definitions each use the next."""
    links = {str(at): link({"$ref": f"#/$defs/{at + 1}"}) for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): last}}


def nested(depth):
    schema = INTEGER
    for _ in range(depth):
        schema = {"items": schema}
    return schema


REFUSED = {
    "'uniqueItems', which isn't supported": {"type": "array", "uniqueItems": True},
    "at '#/properties/a' uses 'not'": {"properties": {"a": {"not": INTEGER}}},
    "'dependentRequired'": {"$schema": DRAFT_7, "dependentRequired": {"a": ["b"]}},
    "the format 'regex'": {"type": "string", "format": "regex"},
    "look-around": {"type": "string", "pattern": "(?=a)b"},
    "'oneOf' may overlap": {"oneOf": [INTEGER, {"minimum": 2}]},
    "branches of a 'oneOf'": {"oneOf": [HAS_A, INTEGER]},  # an integer is valid for both
    "'minProperties'": {"type": "object", "minProperties": 2},
    r"beyond 2\^53": {"const": 2**53 + 1},
    "must point into the schema": {"$ref": "other.json#/a"},
    "doesn't define": {"$ref": "#/$defs/missing"},
    r"'\$id'": {"items": {"$id": "inner", "items": {"$ref": "#"}}},
    "wrong type for 'properties'": {"properties": ["a"]},
    "Invalid type: strin": {"type": "strin"},
    "must be an object, not str": '{"type": "object"}',
    "is wrapped": {"name": "person", "schema": INTEGER},
    "isn't JSON": {"enum": {1, 2}},
    "not valid Unicode": {"const": "\ud800"},
    "Unsatisfiable.*minimum": INTEGER | {"minimum": 3, "maximum": 2},
    "requires itself": {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]},
    "above the limit": {"type": "array", "minItems": 10**9},
    "more than 64 levels": nested(100),
    "nested too deeply": nested(100_000),
    f"the limit is {MAX_CHARACTERS:,}": {"enum": list(range(100_000))},
    "too large": {"allOf": [{"anyOf": [{"required": [f"a{at}"]}, {"required": [f"b{at}"]}]} for at in range(40)]},
    "too deep": chain(5000, lambda reference: reference),  # it overflows the native stack
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_schema_that_cannot_be_enforced_is_refused_by_name(walker, cause):
    with pytest.raises(ConstraintError, match=cause) as refusal:
        walker.compiler.compile(Constraint.json_schema(REFUSED[cause]))
    assert "\n" not in str(refusal.value)


@settings(max_examples=60)
@given(st.sampled_from(["oneOf", "anyOf", "items", "properties", "required", "$ref", "format", "minimum"]), CONSTANTS)
def test_a_malformed_schema_raises_only_a_constraint_error(walker, keyword, value):
    inner = {"type": "object", "minProperties": 1, keyword: value}
    try:
        grammar = walker.compiler.compile(Constraint.json_schema({"oneOf": [inner]}))
    except ConstraintError as error:
        assert "too deep" not in str(error)  # which would mean that the child crashed
    else:
        assert walker.allowed(grammar.matcher()).any()
