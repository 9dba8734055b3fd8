"""Tests of stop strings and tool calls, for every way of cutting a reply into tokens."""

import json
import re
from itertools import groupby, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune.engine.text.detokenizer import Detokenizer
from kogtune.engine.text.fragments import Fragment
from kogtune.engine.text.tokenizer import ByteTokenizer
from kogtune.server.calls import ToolCall, ToolParser
from kogtune.server.output import OutputParser
from kogtune.server.tools.registry import HermesParser, Llama3Parser, MistralParser, parser_for

CALL = '{"name": "f", "arguments": {"x": "안녕 😀"}}'
FOUND = ToolCall("f", '{"x": "안녕 😀"}')
LETTERS = "ab \n안녕😀👩‍🔬"
MARKERS = [*HermesParser.markers, *Llama3Parser.markers, *MistralParser.markers]
PARTS = [*MARKERS, f"<tool_call>\n{CALL}\n</tool_call>", CALL, f"[{CALL}]", f"[TOOL_CALLS]f[ARGS]{CALL}", *'{}<;" \na']


class Runs(ByteTokenizer):
    """A tokenizer whose tokens are these runs of bytes."""

    def __init__(self, runs):
        self._runs = runs

    def token_bytes(self, token, is_first=False):
        return self._runs[token]


def cut_anywhere(data, text):
    """Cut the text into tokens at arbitrary bytes, and return the pieces that a detokenizer yields."""
    raw = text.encode()
    cuts = sorted(data.draw(st.sets(st.integers(0, len(raw)))) | {0, len(raw)})
    runs = [raw[start:end] for start, end in pairwise(cuts)]
    stream = Detokenizer(Runs(runs))
    return [*map(stream.push, range(len(runs))), stream.flush()]


def with_special(text, special=(*MARKERS, "<|end|>")):
    """Split the text into the fragments that a tokenizer with these special tokens would give."""
    return [Fragment(part, part in special) for part in re.split(f"({'|'.join(map(re.escape, special))})", text)]


def read(parser, pieces, stops=()):
    output = parser if isinstance(parser, OutputParser) else OutputParser(stops, parser)
    fragments = [piece if isinstance(piece, Fragment) else Fragment(piece) for piece in pieces]
    events = [event for fragment in fragments for event in output.push([fragment])] + output.finish()
    runs = groupby(events, key=lambda event: isinstance(event, str))
    return [event for is_text, run in runs for event in (["".join(run)] if is_text else run)]


@given(st.data(), st.text(LETTERS, max_size=25), st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3))
def test_streamed_text_ends_where_the_first_stop_string_is_completed(data, text, stops):
    start = data.draw(st.integers(0, len(text)))
    stops = [*stops, text[start : start + data.draw(st.integers(0, 6))]]
    endings = ((end, stop) for end in range(len(text) + 1) for stop in sorted(stops, key=len, reverse=True))
    expected = next((text[: end - len(stop)] for end, stop in endings if stop and text[:end].endswith(stop)), None)

    output = OutputParser(stops, ToolParser())
    assert "".join(read(output, cut_anywhere(data, text))) == (text if expected is None else expected)
    assert output.has_stopped == (expected is not None)


def test_only_what_could_become_a_stop_string_is_held_back():
    output = OutputParser(["안녕하"], ToolParser())
    assert [output.push([Fragment(piece)]) for piece in ("a안", "녕", "b안")] == [["a"], [], ["안녕b"]]


@pytest.mark.parametrize(
    ("stop", "expected"), [("<|end|>", "a "), (" <|end|>b", "a"), ("end", "a b c"), (" b", "a"), ("<|end|>c", "a b c")]
)
def test_stop_strings_see_special_tokens_and_the_user_does_not(stop, expected):
    assert read(ToolParser(), with_special("a <|end|>b c"), [stop]) == [expected]


@pytest.mark.parametrize("parser", [ToolParser, HermesParser, Llama3Parser, MistralParser])
@given(data=st.data(), text=st.lists(st.sampled_from(PARTS), max_size=9).map("".join))
def test_calls_and_text_are_the_same_for_any_cuts_and_no_text_is_lost(parser, data, text):
    whole = read(parser({"f"}), [text])
    assert read(parser({"f"}), cut_anywhere(data, text)) == read(parser({"f"}), text) == whole
    if all(isinstance(event, str) for event in whole):
        assert "".join(whole) == text


@pytest.mark.parametrize("parser", [HermesParser, Llama3Parser, MistralParser])
@given(text=st.lists(st.sampled_from(PARTS), max_size=9).map("".join))
def test_markers_that_are_special_tokens_give_the_same_calls_and_never_show(parser, text):
    special, plain = (read(parser({"f"}), pieces) for pieces in (with_special(text, parser.markers), [text]))
    assert [it for it in special if isinstance(it, ToolCall)] == [it for it in plain if isinstance(it, ToolCall)]
    assert not any(marker in it for it in special if isinstance(it, str) for marker in parser.markers)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>\n",
            ["Let me see.", FOUND, FOUND],
        ),
        (f"<tool_call>\n{CALL}", [FOUND]),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", [FOUND, FOUND]),
        (f"<tool_call>[{CALL}, 3]</tool_call>", None),
        (f"I strip <think> tags.<tool_call>{CALL}</tool_call>", ["I strip <think> tags.", FOUND]),
        ('<tool_call>{"name": "g", "arguments": null}</tool_call>', [ToolCall("g", "{}")]),
        ('<tool_call>{"name": "g", "arguments": "{\\"a\\": 1}"}</tool_call>', [ToolCall("g", '{"a": 1}')]),
        (
            '<tool_call>{"name": "g", "arguments": {"a": "</tool_call>"}}</tool_call>',
            [ToolCall("g", json.dumps({"a": "</tool_call>"}))],
        ),
        (f"<tool_call>{{oops</tool_call><tool_call>{CALL}</tool_call>", ["<tool_call>{oops</tool_call>", FOUND]),
        (f"<think><tool_call>{CALL}</tool_call></think>", None),
        ('<tool_call>{"name": "g", "arguments": {"a": NaN}}</tool_call>', None),
        ('<tool_call>{"name": "g", "arguments": {"a', None),
        ('<tool_call>{"a":' + "[" * 5000 + "</tool_call>", None),
    ],
    ids=range(13),
)
def test_qwen_tool_calls_are_parsed(text, expected):
    assert read(HermesParser({"f"}), text) == (expected or [text])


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
def test_llama_3_tool_calls_are_parsed(text, expected):
    assert read(Llama3Parser({"f"}), text) == (expected or [text])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"[TOOL_CALLS] [{CALL}, {CALL}]<|end|>", [FOUND, FOUND]),
        (
            f"Let me see.[TOOL_CALLS]f[ARGS]{FOUND.arguments}[TOOL_CALLS]g[ARGS]{{}}",
            ["Let me see.", FOUND, ToolCall("g", "{}")],
        ),
        (f"[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{FOUND.arguments}", [FOUND]),
        ("[TOOL_CALLS][{oops", ["[{oops"]),
        (f"[{CALL}]", None),
    ],
    ids=range(5),
)
def test_mistral_tool_calls_are_parsed(text, expected):
    assert read(MistralParser({"f"}), with_special(text)) == (expected or [text])


def test_mistral_gets_ids_of_nine_characters_that_still_match():
    asking = {"role": "assistant", "tool_calls": [{"id": "call_1"}, {"id": "a1b2c3d4e"}]}
    asked, answer = MistralParser().arranged([asking, {"role": "tool", "tool_call_id": "call_1"}])
    assert [call["id"] for call in asked["tool_calls"]] == [answer["tool_call_id"], "a1b2c3d4e"]
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", it) for it in (answer["tool_call_id"], MistralParser.new_call_id()))


def test_a_call_inside_a_think_block_that_the_prompt_opened_stays_text():
    parser, call = HermesParser({"f"}), f"<tool_call>{CALL}</tool_call>"
    parser.follow("assistant\n<think>\n")
    assert read(parser, f"{call}</think>{call}") == [f"{call}</think>", FOUND]


def test_llama_3_gets_one_call_per_message_and_each_result_after_its_call():
    def asking(*ids):
        return {"role": "assistant", "tool_calls": [{"id": it} for it in ids]}

    user, (a, b) = {"role": "user"}, ({"role": "tool", "tool_call_id": it} for it in "ab")
    arranged = Llama3Parser().arranged([user, asking("a", "b", "c"), b, a, user, asking("d")])
    assert arranged == [user, asking("b"), b, asking("a"), a, asking("c"), user, asking("d")]


def test_the_template_chooses_the_parser():
    signs = "<tool_call>", "[TOOL_CALLS]", "ipython", "<tool_call><function=name>", "<call>"
    chosen = [parser_for("{{ tools }}" + sign) for sign in signs]
    assert chosen == [HermesParser, MistralParser, Llama3Parser, None, None]
