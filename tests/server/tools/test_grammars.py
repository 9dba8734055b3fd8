"""Tests of each format's grammar: what it allows, and that its parser reads every reply as valid calls."""

import json

import pytest
from jsonschema import Draft202012Validator

from kogtune.engine.errors import ConstraintError
from kogtune.engine.text.thoughts import Thoughts
from kogtune.server.tools.choice import ToolChoice
from kogtune.server.tools.formats.gemma import Gemma
from kogtune.server.tools.formats.granite import Granite
from kogtune.server.tools.formats.hermes import Hermes
from kogtune.server.tools.formats.llama3 import Llama3
from kogtune.server.tools.formats.qwen_xml import QwenXml
from kogtune.server.tools.grammar import tool_constraint
from kogtune.server.tools.rules import MAX_FORCED_CALLS
from tests.support.markers import slow_case
from tests.support.replies import Broken, Called, calls_in, parser_of, pushed, read, tool
from tests.support.tool_calls import as_gemma, as_xml, each_format_among_text, each_writer
from tests.support.tool_grammars import (
    ANSWER,
    AUTO,
    FIND,
    LOOSE,
    PARIS,
    REQUIRED,
    STRICT,
    TYPED,
    closed,
    is_valid,
    model_with,
)


@pytest.fixture(params=[True, False], ids=["tokens", "text"])
def speaker(request):
    return model_with(request.param)


def replies(speaker, tool_format, tools, choice, response=None, walks=40):
    """Parse random replies, check that their calls are valid, and return their blocks."""
    grammar = speaker.grammar(tool_format, tools, choice, response)
    walked = [fragments for seed in range(walks) if (fragments := speaker.walk(grammar, seed)) is not None]
    assert len(walked) > walks / 2
    for fragments in walked:
        blocks = read(parser_of(tool_format, tools), fragments)
        context = "".join(fragment.text for fragment in fragments)
        assert not any(isinstance(block, Broken) for block in blocks), context
        assert all(map(is_valid, calls_in(blocks))), context
        yield blocks


@each_format_among_text
@pytest.mark.parametrize("walks", [8, slow_case(100)])
def test_a_forced_reply_is_only_valid_calls(speaker, tool_format, walks):
    choices = [LOOSE, *([each] for each in LOOSE)]
    found = [blocks for tools in choices for blocks in replies(speaker, tool_format, tools, REQUIRED, walks=walks)]
    assert all(blocks and blocks == calls_in(blocks) for blocks in found)
    assert max(map(len, found)) > 1


@each_format_among_text
@pytest.mark.parametrize("walks", [30, slow_case(300)])
def test_strict_calls_among_free_text_are_valid(speaker, tool_format, walks):
    blocks = [block for reply in replies(speaker, tool_format, STRICT, AUTO, walks=walks) for block in reply]
    assert {type(block) for block in blocks} == {str, Called}


@each_format_among_text
def test_a_named_choice_is_one_call_of_that_tool(speaker, tool_format):
    for blocks in replies(speaker, tool_format, LOOSE, ToolChoice(name="find"), walks=10):
        assert [call.name for call in blocks] == ["find"]


@each_format_among_text
def test_with_a_response_format_a_reply_is_calls_or_the_answer(speaker, tool_format):
    found = list(replies(speaker, tool_format, STRICT[:2], AUTO, TYPED))
    answers = [blocks for blocks in found if blocks != calls_in(blocks)]
    assert 0 < len(answers) < len(found)
    assert all(Draft202012Validator(ANSWER).is_valid(json.loads(text)) for [text] in answers)


@each_writer
def test_a_grammar_allows_what_models_write_and_lets_them_end(speaker, tool_format, write):
    one, two, wrong = write([PARIS]), write([PARIS, ("find-all", {})]), write([("find", {"city": "a", "days": 0})])
    either = speaker.grammar(tool_format, STRICT, AUTO, TYPED)
    forced, free = (speaker.grammar(tool_format, STRICT, choice) for choice in (REQUIRED, AUTO))
    for grammar in (either, forced, free):
        assert [speaker.allows(grammar, text) for text in (one, one + "\n", two, wrong)] == [True, True, True, False]
    assert speaker.allows(either, '{"name": "fi", "legs": 4}')
    assert not any(speaker.allows(forced, text) for text in ("", "Hi.", write([PARIS] * (MAX_FORCED_CALLS + 1))))
    assert all(speaker.allows(free, text) for text in ("", "a < b [1]", '{"name": "Llama"}', one + " Done."))
    for required in (True, False):
        single = speaker.grammar(tool_format, STRICT, ToolChoice(required, parallel=False))
        assert (speaker.allows(single, one), speaker.allows(single, two)) == (True, False)


@each_writer
def test_only_a_strict_tool_is_refused_for_its_schema(tool_format, write):
    speaker = model_with(True)
    for unsupported in ({"type": "array", "uniqueItems": True}, {"type": "string", "pattern": "(?=a)"}):
        tools = [tool("find", FIND), tool("odd", closed(x=unsupported))]
        grammar = speaker.grammar(tool_format, tools, REQUIRED)
        assert speaker.allows(grammar, write([("odd", {"y": 1})]))
        assert not speaker.allows(grammar, write([("find", {"y": 1})]))
        with pytest.raises(ConstraintError, match="the strict tool 'odd'"):
            speaker.grammar(tool_format, [tool("odd", closed(x=unsupported), strict=True)], AUTO)


@each_writer
def test_a_tool_that_is_neither_strict_nor_forced_takes_any_object(tool_format, write):
    speaker = model_with(True)
    assert tool_constraint(tool_format, speaker.compiler, LOOSE, ToolChoice(parallel=False)) is None
    assert speaker.allows(speaker.grammar(tool_format, [LOOSE[0], STRICT[1]], AUTO), write([("find", {"y": 1})]))


@each_writer
def test_a_forced_call_of_a_tool_with_empty_parameters_has_no_arguments(tool_format, write):
    speaker = model_with(True)
    grammar = speaker.grammar(tool_format, [tool("f", {})], REQUIRED)
    assert [speaker.allows(grammar, write([("f", arguments)])) for arguments in ({}, {"a": 1})] == [True, False]


@each_writer
def test_a_forced_call_has_unlisted_arguments_only_if_its_schema_asks_for_them(tool_format, write):
    speaker, listed = model_with(True), {"properties": {"a": {"type": "integer"}}}
    for more, is_allowed in [({}, False), ({"required": ["b"]}, True)]:
        grammar = speaker.grammar(tool_format, [tool("f", listed | more)], REQUIRED)
        assert speaker.allows(grammar, write([("f", {"a": 1, "b": 2})])) == is_allowed


def test_thoughts_stay_free_before_a_forced_call(speaker):
    constraint = tool_constraint(Hermes(), speaker.compiler, LOOSE, ToolChoice(name="find-all"))
    grammar = speaker.compiler.compile(constraint.after(Thoughts(are_open=True), speaker.tokenizer))
    assert speaker.allows(grammar, 'Hm.\n</think>\n\n<tool_call>\n{"name": "find-all", "arguments": {}}\n</tool_call>')
    assert not speaker.allows(grammar, "Hm.\n</think>\n\nHi.")


def test_granite_may_spell_its_marker_as_a_tag(speaker):
    for choice in (REQUIRED, AUTO):
        grammar = speaker.grammar(Granite(), STRICT, choice)
        calls = (json.dumps([{"name": "find", "arguments": {"city": city}}]) for city in ("Paris", 1))
        assert [speaker.allows(grammar, f"<tool_call>{it}") for it in calls] == [True, False]


def test_llama_3_may_spread_a_strict_call_over_lines(speaker):
    call = json.dumps({"type": "function", "name": "find", "parameters": "ARGUMENTS"}, indent=4)
    text = "Let me see. <|python_tag|>" + call.replace('"ARGUMENTS"', '{"city": "Paris"}')
    assert speaker.allows(speaker.grammar(Llama3(), STRICT, AUTO), text)


def test_a_strict_xml_value_may_be_raw_text_with_tags_or_a_python_word(speaker):
    tools = [tool("f", closed(a={"type": "string"}, b={"type": "boolean"}), strict=True)]
    arguments = {"a": '  <b>"</parameter>\n', "b": True}
    text = as_xml("f", arguments).removeprefix("<tool_call>\n")
    assert speaker.allows(speaker.grammar(QwenXml(), tools, AUTO), text)
    assert read(parser_of(QwenXml(), tools), text) == [Called("f", arguments)]


def test_a_strict_xml_string_that_the_grammar_has_quoted_still_streams():
    tools = [tool("f", closed(a={"type": "string", "maxLength": 5000}), strict=True)]
    text = as_xml("f", {"a": json.dumps("one two\n" * 100)})
    assert model_with(True).allows(model_with(True).grammar(QwenXml(), tools, AUTO), text)
    _, *arguments = pushed(parser_of(QwenXml(), tools), text[: text.index(" two")])
    assert "".join(part.text for part in arguments) == '{"a": "one'


@pytest.mark.parametrize(
    ("name", "schema", "cause"),
    [
        ("a>b", None, "can't hold 'a>b'"),
        ("f", closed(**{"a\nb": {}}), r"can't hold 'a\\nb'"),
        ("f", {"anyOf": [FIND, closed()]}, "the top level of a schema"),
        ("f", {"required": [[]]}, "must be a list of strings"),
        ("f", closed(a={"enum": 1}), "enum"),
        ("\ud800", None, "not valid Unicode"),
    ],
    ids=range(6),
)
def test_what_xml_cannot_enforce_is_refused(name, schema, cause):
    with pytest.raises(ConstraintError, match=cause):
        model_with(True).grammar(QwenXml(), [tool(name, schema, strict=True)], AUTO)


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"type": "string"}, ["", 'say "a",\n<b>}'], [1]),
        ({"enum": ["c", "cm", 3, *map(str, range(2100))]}, ["c", "cm", 3], ["m", ""]),
        ({"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 2}, [["a"], ["a", "b"]], [[], [1]]),
        ({"type": "array", "maxItems": 1}, [[], [{"k": ["a", None], "a b:": 1}]], [[1, 2]]),
        (
            closed(["M"], z={"type": "boolean"}, M={"type": "string"}, a={"type": "null"}) | {"type": "object"},
            [{"M": "a"}, {"a": None, "M": "a", "z": True}, {"M": "", "z": False}],
            [{}, {"a": None}, {"M": "a", "b": 1}],
        ),
    ],
    ids=["string", "enum", "list", "anything", "object"],
)
def test_gemma_writes_common_schemas_in_its_own_syntax(speaker, schema, allowed, refused):
    grammar = speaker.grammar(Gemma(), [tool("f", closed(x=schema), strict=True)], AUTO)
    verdicts = [speaker.allows(grammar, as_gemma("f", {"x": value})) for value in allowed + refused]
    assert verdicts == [True] * len(allowed) + [False] * len(refused)


def test_gemma_writes_json_where_raw_text_cannot_be_held_to_the_schema(speaker):
    tools = [tool("f", closed(x={"type": "string", "pattern": "^a+$"}), strict=True)]
    text = '<|tool_call>call:f{x:"aa"}<tool_call|>'
    assert speaker.allows(speaker.grammar(Gemma(), tools, AUTO), text)
    assert read(parser_of(Gemma(), tools), text) == [Called("f", {"x": "aa"})]


def test_gemmas_thoughts_stay_free_before_a_forced_call(speaker):
    constraint = tool_constraint(Gemma(), speaker.compiler, LOOSE, ToolChoice(name="find"))
    grammar = speaker.compiler.compile(constraint.after(Thoughts("<|channel>thought", "<channel|>"), speaker.tokenizer))
    thoughts, call = "<|channel>thought\nHm.\n<channel|>", as_gemma(*PARIS)
    assert [speaker.allows(grammar, it) for it in (thoughts + call, call, thoughts + "Hi.")] == [True, True, False]
