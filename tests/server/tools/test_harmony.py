"""Tests of how a reply in harmony is read, and of its grammars."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kogtune.engine.errors import ConstraintError
from kogtune.engine.text.harmony import Channels
from kogtune.server.output import OutputParser
from kogtune.server.parts import Thought
from kogtune.server.tools.formats.harmony import Harmony
from kogtune.server.tools.grammar import tool_constraint
from tests.support.replies import Broken, Called, calls_in, cut_anywhere, pushed, read, tool, with_special
from tests.support.tool_grammars import AUTO, HARMONY_TAGS, LOOSE, PARIS, REQUIRED, STRICT, TYPED, is_valid, model_with

TAGS = [*HARMONY_TAGS, "<|call|>", "<|return|>"]
NEXT = "<|end|><|start|>assistant"
THINK, SAY, ANSWER = (f"<|channel|>{channel}<|message|>" for channel in ("analysis", "commentary", "final"))
ARGUMENTS = '{"city": "Paris"}'
CALLS = [
    f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{ARGUMENTS}",
    f"<|channel|>commentary to=functions.find<|message|>{ARGUMENTS}",
    f" to=functions.find<|channel|>commentary json<|message|>{ARGUMENTS}",
]
THOUGHTS = f"{THINK}Hm.{NEXT}"


def parser(splits=True, stops=(), is_in_answer=False):
    return OutputParser(stops, Harmony().parser(LOOSE, AUTO), Channels(is_in_answer), splits)


def blocks(text, **options):
    return read(parser(**options), with_special(text, TAGS))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHTS}{ANSWER}  Hi.\n<|return|>", [Thought("Hm."), "  Hi.\n"]),
        *((f"{THOUGHTS}{call}<|call|>", [Thought("Hm."), PARIS]) for call in CALLS),
        (f"<|channel|>analysis to=functions.find code<|message|>{ARGUMENTS}<|call|>", [PARIS]),
        ("<|channel|>commentary to=functions.find<|message|><|call|>", [Called("find", {})]),
        (f"{SAY}Looking.{NEXT}{CALLS[0]}<|call|>", ["Looking.", PARIS]),
        (f"{THOUGHTS}{THOUGHTS}{SAY}One.{NEXT}{ANSWER}Two.", [Thought("Hm.\n\nHm."), "One.\n\nTwo."]),
        (f"{THINK}Hm.{ANSWER}Hi.", [Thought("Hm."), "Hi."]),
        ("<|channel|>analysis to=python<|message|>1 + 1<|call|>", [Thought("1 + 1")]),
        ("<|channel|>final <|constrain|>json<|message|>{}", ["{}"]),
        (f"{THOUGHTS}<|channel|>fin", [Thought("Hm.")]),
        (CALLS[0][:-4], [Broken("find"), 'commentary to=functions.find{"city": "Par']),
        ("Hello.<|return|>", ["Hello."]),
    ],
)
def test_each_message_goes_where_its_header_says(text, expected):
    assert blocks(text) == expected


def test_thoughts_that_are_not_split_off_are_a_paragraph_of_the_text():
    assert blocks(f"{THOUGHTS}{ANSWER}Hi.", splits=False, stops=["assistant"]) == ["Hm.\n\nHi."]


def test_a_stop_string_applies_to_neither_headers_nor_thoughts():
    assert blocks(f"{THOUGHTS}{ANSWER}Hi. Bye.", stops=["final", "assistant", "."]) == [Thought("Hm."), "Hi"]


def test_a_continued_message_starts_in_its_text():
    assert blocks(f" is it.{NEXT}{CALLS[0]}", is_in_answer=True) == [" is it.", PARIS]


def test_a_reply_with_no_header_streams_once_it_is_too_long_to_be_one():
    assert "".join(part.text for part in pushed(parser(), "a" * 300)) == "a" * 300


@settings(max_examples=100)
@given(data=st.data(), pieces=st.lists(st.sampled_from([*TAGS, *CALLS, NEXT, THINK, ANSWER, "안", " ", "a" * 200])))
def test_a_reply_is_the_same_for_any_cuts_and_shows_no_tag(data, pieces):
    fragments = with_special("".join(pieces), TAGS)
    cut = [piece for it in fragments for piece in ([it] if it.is_special else cut_anywhere(data, it.text))]
    assert read(parser(), cut) == (whole := read(parser(), fragments))
    assert "<|" not in repr(whole)


def grammar_for(tools, choice, response=None):
    speaker = model_with(True)
    constraint = tool_constraint(Harmony(), speaker.compiler, tools, choice, response)
    return speaker.compiler.compile(constraint.after(Channels(), speaker.tokenizer))


@pytest.mark.parametrize(
    ("tools", "choice", "response", "answers"),
    [
        (STRICT[:2], REQUIRED, None, []),
        (STRICT[:2], AUTO, None, ["Hi.", '{"name": "a", "legs": 4}']),
        (STRICT[:2], AUTO, TYPED, ['{"name": "a", "legs": 4}']),
        ([], AUTO, TYPED, ['{"name": "a", "legs": 4}']),
    ],
    ids=["forced", "strict", "either", "typed"],
)
def test_a_grammar_leaves_the_thoughts_free_and_writes_the_headers(tools, choice, response, answers):
    grammar, allows = grammar_for(tools, choice, response), model_with(True).allows
    for start in ("", THOUGHTS):
        assert [allows(grammar, start + call) for call in CALLS] == [bool(tools)] * len(CALLS)
        assert [it for it in ("Hi.", '{"name": "a", "legs": 4}') if allows(grammar, start + ANSWER + it)] == answers
        assert not any(allows(grammar, start + it) for it in ("", *answers, CALLS[0].replace("city", "town")))


@pytest.mark.parametrize("choice", [REQUIRED, AUTO], ids=["forced", "strict"])
def test_random_replies_have_only_valid_calls(choice):
    grammar = grammar_for(STRICT[:-1], choice)
    walked = filter(None, (model_with(True).walk(grammar, seed) for seed in range(40)))
    replies = [[it for it in read(parser(), fragments) if not isinstance(it, Thought)] for fragments in walked]
    calls = [call for reply in replies for call in calls_in(reply)]
    assert len(calls) > 5
    assert all(map(is_valid, calls))
    assert {type(block) for reply in replies for block in reply} == ({Called} if choice.is_forced else {str, Called})


def test_a_name_that_a_header_cannot_hold_is_refused():
    with pytest.raises(ConstraintError, match="can't hold 'a b'"):
        grammar_for([tool("a b")], REQUIRED)


def test_constrained_calls_cannot_follow_a_continued_message():
    speaker = model_with(True)
    with pytest.raises(ConstraintError, match="can't continue a final assistant message"):
        tool_constraint(Harmony(), speaker.compiler, LOOSE[:1], REQUIRED).after(Channels(True), speaker.tokenizer)


def test_a_tool_is_declared_with_what_the_template_joins_as_text():
    listed = {"level": {"enum": [1, None], "default": None}, "days": {"type": "integer", "default": 1}, "odd": True}
    declared = Harmony().declared(tool("f", {"properties": listed}))
    expected = listed | {"level": {"enum": [1, None], "default": "null"}}
    assert declared == tool("f", {"properties": expected}, description="")


def test_past_messages_become_what_the_template_takes():
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": json.dumps(name)} for name in "ba"]
    asking = {"role": "assistant", "reasoning_content": "Hm.", "content": "Looking.", "tool_calls": calls}
    arranged = Harmony().arranged([asking, *results, {"role": "system", "content": "Be brief."}])
    assert [(it["role"], it.get("thinking"), it["content"], it.get("tool_calls")) for it in arranged] == [
        ("assistant", "Hm.\n\nLooking.", "", calls[1:]),
        ("tool", None, '"b"', None),
        ("assistant", None, "", calls[:1]),
        ("tool", None, '"a"', None),
        ("user", None, "Be brief.", None),
    ]
