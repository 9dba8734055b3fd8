"""Tests of each format's parser, for every way of cutting a reply into tokens."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kogtune.server.parts import Arguments, CallEnd
from kogtune.server.tools.formats.gemma import Gemma
from kogtune.server.tools.formats.granite import Granite
from kogtune.server.tools.formats.harmony import Harmony
from kogtune.server.tools.formats.hermes import Hermes
from kogtune.server.tools.formats.llama3 import Llama3
from kogtune.server.tools.formats.mistral import Mistral
from kogtune.server.tools.formats.qwen_xml import QwenXml
from kogtune.server.tools.reader import Reader
from kogtune.server.tools.registry import FORMATS, format_for
from tests.support.replies import Broken, Called, calls_in, cut_anywhere, parser_of, pushed, read, tool, with_special
from tests.support.tool_calls import as_gemma, as_xml, each_format, each_writer

ARGUMENTS = '{"x": "안녕 😀"}'
CALL, FOUND = f'{{"name": "f", "arguments": {ARGUMENTS}}}', Called("f", json.loads(ARGUMENTS))
XML_CALL = "<function=f>\n<parameter=x>\n안녕 😀\n</parameter>\n</function>"
GEMMA_CALL = as_gemma(*FOUND)
MARKERS = sorted({marker for each in FORMATS for marker in each.markers})
PIECES = [
    *MARKERS,
    *(f"<tool_call>\n{call}\n</tool_call>" for call in (CALL, XML_CALL)),
    *(CALL, CALL[:-5], f"[{CALL},", f"[{CALL}]", f"[TOOL_CALLS]f[ARGS]{CALL}", XML_CALL[:-25], " " * 130),
    *(GEMMA_CALL, GEMMA_CALL[:-20], f"<|channel|>commentary to=functions.f<|message|>{ARGUMENTS}"),
    *'{}<>;" \na',
]
REPLIES = st.lists(st.sampled_from(PIECES), max_size=9).map("".join)

TEXTS = st.lists(st.sampled_from([*'a1 \n\t"\\<{[안', "</parameter>", "</tool_call>", "None"]), max_size=6).map("".join)
VALUES = {
    "text": ({"type": "string"}, TEXTS),
    "count": ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, st.none() | st.integers()),
    "ratio": ({"type": "number"}, st.floats(allow_nan=False, allow_infinity=False)),
    "dry-run": ({"type": "boolean"}, st.booleans()),
    "items": ({"type": "array"}, st.lists(st.integers() | TEXTS | st.just("</parameter></function>"), max_size=3)),
    "fields": ({"type": "object"}, st.dictionaries(TEXTS, st.none() | TEXTS, max_size=2)),
}
EDIT = tool("edit-file", {"properties": {key: schema for key, (schema, _) in VALUES.items()}})
EDITS = st.fixed_dictionaries({}, optional={key: values for key, (_, values) in VALUES.items()})


@each_format
@settings(max_examples=60)
@given(data=st.data(), text=REPLIES)
def test_a_reply_is_the_same_for_any_cuts_and_no_text_is_lost(tool_format, data, text):
    whole = read(parser_of(tool_format), [text])
    assert read(parser_of(tool_format), cut_anywhere(data, text)) == read(parser_of(tool_format), text) == whole
    if not calls_in(whole):
        assert "".join(block for block in whole if isinstance(block, str)) == text


@each_format
@settings(max_examples=40)
@given(text=REPLIES)
def test_markers_that_are_special_tokens_give_the_same_calls_and_never_show(tool_format, text):
    special = read(parser_of(tool_format), with_special(text, tool_format.markers))
    assert calls_in(special) == calls_in(read(parser_of(tool_format), [text]))
    assert not any(marker in it for it in special if isinstance(it, str) for marker in tool_format.markers)


@each_writer
@settings(max_examples=30)
@given(data=st.data(), edits=st.lists(EDITS, min_size=1, max_size=2))
def test_calls_read_back_as_they_were_written(tool_format, write, data, edits):
    calls = [Called("edit-file", arguments) for arguments in edits]
    assert read(parser_of(tool_format, [EDIT]), cut_anywhere(data, write(calls))) == calls


@each_writer
def test_a_reply_that_is_cut_anywhere_has_no_call_with_missing_arguments(tool_format, write):
    calls = [
        Called("edit-file", {"text": '}"\n', "count": 12, "fields": {"a": {}}}),
        Called("edit-file", {"items": [1]}),
    ]
    text = write(calls)
    for length in range(len(text)):
        blocks = read(parser_of(tool_format, [EDIT]), [text[:length]])
        assert (found := calls_in(blocks)) == calls[: len(found)]
        if Broken("edit-file") in blocks:
            assert isinstance(blocks[-2], Broken)
            assert "edit-file" in blocks[-1]
            assert text[:length].endswith(blocks[-1])


@each_writer
@pytest.mark.parametrize("arguments", [{"text": "one two three"}, {"items": ["one two three"]}], ids=["text", "list"])
def test_arguments_stream_as_they_are_written(tool_format, write, arguments):
    text = write([("edit-file", arguments)])
    start, *parts = pushed(parser_of(tool_format, [EDIT]), text[: text.index(" three")])
    assert start.name == "edit-file"
    assert all(isinstance(part, Arguments) for part in parts)
    assert "".join(part.text for part in parts) == json.dumps(arguments).partition(" three")[0]


@each_writer
def test_a_reply_ends_at_its_first_call_unless_calls_may_be_parallel(tool_format, write):
    parser = parser_of(tool_format, parallel=False)
    assert pushed(parser, [write([FOUND, FOUND]) + " Done."])[-1] == CallEnd(is_complete=True)
    assert (parser.has_stopped, parser.finish()) == (True, [])
    assert read(parser_of(tool_format, parallel=False), write([FOUND, FOUND])) == [FOUND]


@each_format
@pytest.mark.parametrize(
    "piece",
    [
        '<tool_call>{"name": "f", "arguments": {"x": "',
        '<|python_tag|>{"name": "f", "parameters": {"x": ["',
        '[TOOL_CALLS]f[ARGS]{"x": "',
        '<tool_call><function=f><parameter=x>["</parameter> ',
        '<function=f><parameter=x>["</parameter></function>',
        "<function=",
        '<|tool_call>call:f{x:[<|"|>',
    ],
    ids=range(7),
)
def test_the_work_is_linear_in_a_reply_of_broken_calls(tool_format, piece, monkeypatch):
    reads, peek = [], Reader.peek
    monkeypatch.setattr(Reader, "peek", lambda reader: reads.append(None) or peek(reader))
    counts = []
    for repeats in (40, 160):
        read(parser_of(tool_format), [piece * repeats])
        counts.append(len(reads) - sum(counts))
    assert counts[1] < 5 * counts[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>\n",
            ["Let me see.", FOUND, FOUND],
        ),
        (f"<tool_call>\n{CALL}", [FOUND]),
        (f"<tool_call>[{CALL}, 3]</tool_call>", [FOUND, " 3]</tool_call>"]),
        (f"I strip <think> tags.<tool_call>{CALL}</tool_call>", ["I strip <think> tags.", FOUND]),
        (f"<tool_call>{{oops</tool_call><tool_call>{CALL}</tool_call>", ["<tool_call>{oops</tool_call>", FOUND]),
        (f"<tool_call>{CALL} and so on", [Broken("f"), f"<tool_call>{CALL} and so on"]),
        (f"<tool_call>{CALL[:-3]}<tool_call>{CALL}", [Broken("f"), f"<tool_call>{CALL[:-3]}", FOUND]),
        ('<tool_call>{"a":' + "[" * 5000 + "</tool_call>", None),
    ],
    ids=range(8),
)
def test_hermes_calls_are_found_among_text(text, expected):
    assert read(parser_of(Hermes()), text) == (expected or [text])


@pytest.mark.parametrize(
    ("members", "arguments"),
    [
        ('"name": "g"', {}),
        ('"name": "g", "arguments": null', {}),
        ('"arguments": {"a": 1}, "name": "g"', {"a": 1}),
        ('"type": "name", "name": "g", "id": {"name": "h"}, "parameters": {"a": 1}, "n": 1', {"a": 1}),
        (r'"name": "g", "arguments": "{\"a\": 1}"', {"a": 1}),
        ('"name": "g", "arguments": { }, "parameters": {"a": 1}', {"a": 1}),
        ('"name": "g", "parameters": {"a": 1}, "arguments": {"b": 2}', {"b": 2}),
        ('"name": "h", "arguments": {"a": 1}, "name": "g"', {"a": 1}),
        ('"name": "g", "arguments": {"a": "</tool_call>\n\t"}', {"a": "</tool_call>\n\t"}),
        ('"name": "g", "arguments": {"a": NaN}', None),
        ('"name": "g", "arguments": {"a": 1,}', None),
        ('"name": "g", "arguments": [1]', None),
        ('"name": 1, "arguments": {}', None),
    ],
)
def test_the_members_of_a_json_call(members, arguments):
    blocks = read(parser_of(Hermes()), f"<tool_call>{{{members}}}</tool_call>")
    assert calls_in(blocks) == ([] if arguments is None else [Called("g", arguments)])


def test_a_special_token_in_a_string_is_part_of_it_unless_it_ends_the_reply():
    start = '<tool_call>{"name": "f", "arguments": {"x": "a<|end|>'
    assert read(parser_of(Hermes()), with_special(start + '"}}<|end|>', ["<|end|>"])) == [
        Called("f", {"x": "a<|end|>"})
    ]
    assert "<|end|>" not in str(pushed(parser_of(Hermes()), with_special(start, ["<|end|>"])))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f" {CALL}; {CALL}\n".replace("arguments", "parameters"), [FOUND, FOUND]),
        ('{"name": "Llama", "legs": 4}', None),
        (f"Call it like {CALL}", None),
        (f"{CALL}\n\nI will wait.", [FOUND, "I will wait."]),
        (f"Let me see. <|python_tag|>{CALL}", ["Let me see.", FOUND]),
        (CALL.replace('"f"', '"unoffered"'), None),
    ],
)
def test_llama_3_calls_are_found_among_text(text, expected):
    assert read(parser_of(Llama3()), text) == (expected or [text])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"[TOOL_CALLS] [{CALL}, {CALL}]<|end|>", [FOUND, FOUND]),
        (f"Let me see.[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[ARGS]{{}}", ["Let me see.", FOUND, Called("g", {})]),
        (f"[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}", [FOUND]),
        ("[TOOL_CALLS][{oops", ["[{oops"]),
        (f"[{CALL}]", None),
    ],
    ids=range(5),
)
def test_mistral_calls_are_found_among_text(text, expected):
    assert read(parser_of(Mistral()), with_special(text, [*Mistral.markers, "<|end|>"])) == (expected or [text])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Let me see.<|tool_call|>[{CALL}, {CALL}]<|end|>", ["Let me see.", FOUND, FOUND]),
        (f'<tool_call>[{{"arguments": {ARGUMENTS}, "name": "f"}}]<|end|>', [FOUND]),  # as Granite 3.1 really writes it
        ("<|tool_call|>[{oops", ["[{oops"]),
        (f"[{CALL}]", None),
    ],
    ids=range(4),
)
def test_granite_calls_are_found_among_text(text, expected):
    assert read(parser_of(Granite()), with_special(text, ["<|tool_call|>", "<|end|>"])) == (expected or [text])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Let me see.\n\n<tool_call>\n{XML_CALL}\n</tool_call>\n", ["Let me see.", FOUND]),
        (f"<tool_call>{XML_CALL}".replace("\n", ""), [FOUND]),
        (f"{XML_CALL}\n</tool_call>\n{XML_CALL} Done.", [FOUND, FOUND, " Done."]),
        (XML_CALL.replace("=f", "=unoffered"), None),
        (f"<tool_call>{XML_CALL} oops", [Broken("f"), f"<tool_call>{XML_CALL} oops"]),
        (f"<tool_call><function=f>?<tool_call>{XML_CALL}", [Broken("f"), "<tool_call><function=f>?", FOUND]),
    ],
    ids=range(6),
)
def test_xml_calls_are_found_among_text(text, expected):
    assert read(parser_of(QwenXml()), text) == (expected or [text])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "\n    return 1\n", "\n    return 1\n"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "None", "None"),
        ({"type": "string"}, '"use strict"', '"use strict"'),
        ({"type": "string"}, "<parameter=a>\n</parameter>\n</tool_call>", "<parameter=a>\n</parameter>\n</tool_call>"),
        ({"type": "string", "format": "date"}, "2024-10-01", "2024-10-01"),
        ({"type": "string", "format": "date"}, '"2024-10-01"', "2024-10-01"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "None left", "None left"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "12", 12),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "1.5", "1.5"),
        ({"oneOf": [{"$ref": "#/$defs/a~1b"}, {"type": "null"}]}, "12", "12"),
        ({"allOf": [{"minLength": 1}, {"type": "string"}]}, "12", "12"),
        ({"$ref": "#/properties/x"}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, "['a', None, True]", ["a", None, True]),
        ({"type": "array"}, "[" * 200 + "]" * 200, "[" * 200 + "]" * 200),
        ({}, '{"a": 1}', {"a": 1}),
        ({"type": [[]], "enum": 3, "anyOf": 4}, "a", "a"),
    ],
    ids=range(26),
)
def test_an_xml_value_is_typed_by_its_schema(schema, written, value):
    tools = [tool("f", {"properties": {"x": schema}, "$defs": {"a/b": {"type": "string"}}})]
    [call] = read(parser_of(QwenXml(), tools), as_xml("f", {"x": written}))
    assert json.dumps(call.arguments) == json.dumps({"x": value})


def test_xml_templates_get_past_arguments_as_objects():
    [message] = QwenXml().arranged([{"role": "assistant", "tool_calls": [{"function": {"arguments": "{oops"}}]}])
    assert message["tool_calls"] == [{"function": {"arguments": {"arguments": "{oops"}}}]


def test_mistral_gets_ids_of_nine_characters_that_still_match():
    asking = {"role": "assistant", "tool_calls": [{"id": "call_1"}, {"id": "a1b2c3d4e"}]}
    asked, answer = Mistral().arranged([asking, {"role": "tool", "tool_call_id": "call_1"}])
    assert [call["id"] for call in asked["tool_calls"]] == [answer["tool_call_id"], "a1b2c3d4e"]
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", it) for it in (answer["tool_call_id"], Mistral().new_call_id()))


def test_llama_3_gets_one_call_per_message_and_each_result_after_its_call():
    def asking(*ids):
        return {"role": "assistant", "tool_calls": [{"id": it} for it in ids]}

    user, (a, b) = {"role": "user"}, ({"role": "tool", "tool_call_id": it} for it in "ab")
    arranged = Llama3().arranged([user, asking("a", "b", "c"), b, a, user, asking("d")])
    assert arranged == [user, asking("b"), b, asking("a"), a, asking("c"), user, asking("d")]


def test_the_template_chooses_the_format():
    signs = "<tool_call>", "[TOOL_CALLS]", "ipython", "<tool_call><function=a><parameter=b>", "ipython <function=a>"
    chosen = [type(format_for("{{ tools }}" + sign)) for sign in signs]
    assert chosen == [Hermes, Mistral, Llama3, QwenXml, type(None)]
    assert type(format_for("{{ tools }}<|tool_call|>")) is Granite
    assert type(format_for("{{ tools }}<|tool_call>call:")) is Gemma
    assert type(format_for("{{ tools }}<|channel|>commentary")) is Harmony
    assert format_for("<tool_call>") is None


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("{ a b : None, c:[ True,-1.5e3 ] }", {"a b": None, "c": [True, -1500.0]}),
        ('{<|"|>a:b<|"|>:{"c":"d\\n"}}', {"a:b": {"c": "d\n"}}),
        ('{x:<|"|> \\n}<tool_call|>\n<|"|>}', {"x": " \\n}<tool_call|>\n"}),
        ("{x:celsius}", None),
        ("{x:1,}", None),
        ("{x:01}", None),
        ("{x:" + "[" * 200 + "]" * 200 + "}", None),
    ],
    ids=range(7),
)
def test_gemmas_values_are_read_exactly_or_stay_text(written, arguments):
    text = f"<|tool_call>call:files:read-all{written}<tool_call|>"
    expected = [Called("files:read-all", arguments)] if arguments else [Broken("files:read-all"), text]
    assert read(parser_of(Gemma()), text) == expected
