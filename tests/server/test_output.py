"""Tests of stop strings and thoughts, for every way of cutting a reply into tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune.engine.text.fragments import Fragment
from kogtune.engine.text.thoughts import Thoughts
from kogtune.server.output import OutputParser
from kogtune.server.parts import Text, Thought
from kogtune.server.tools.choice import ToolChoice
from kogtune.server.tools.formats.hermes import Hermes
from tests.support.replies import Broken, Called, cut_anywhere, parser_of, pushed, read, tool, with_special

LETTERS = "ab \n안녕😀👩‍🔬"
CALL, FOUND = '<tool_call>{"name": "f", "arguments": {"x": "a.b"}}</tool_call>', Called("f", {"x": "a.b"})
MAY_OPEN, OPEN = Thoughts(), Thoughts(are_open=True)
TAGS = "<think>", "</think>"


def thinker(thoughts=MAY_OPEN, stops=(), splits=True):
    return OutputParser(stops, Hermes().parser([tool("f")], ToolChoice()), thoughts, splits)


@given(st.data(), st.text(LETTERS, max_size=25), st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3))
def test_streamed_text_ends_where_the_first_stop_string_is_completed(data, text, stops):
    start = data.draw(st.integers(0, len(text)))
    stops = [*stops, text[start : start + data.draw(st.integers(0, 6))]]
    endings = ((end, stop) for end in range(len(text) + 1) for stop in sorted(stops, key=len, reverse=True))
    matches = ((text[: end - len(stop)], stop) for end, stop in endings if stop and text[:end].endswith(stop))
    expected, stop = next(matches, (text, None))

    output = OutputParser(stops)
    assert "".join(read(output, cut_anywhere(data, text))) == expected
    assert (output.has_stopped, output.stop_string) == (stop is not None, stop)


def test_only_what_could_become_a_stop_string_is_held_back():
    output = OutputParser(["안녕하"])
    assert [output.push([Fragment(piece)]) for piece in ("a안", "녕", "b안")] == [[Text("a")], [], [Text("안녕b")]]


@pytest.mark.parametrize(
    ("stop", "expected"), [("<|end|>", "a "), (" <|end|>b", "a"), ("end", "a b c"), (" b", "a"), ("<|end|>c", "a b c")]
)
def test_stop_strings_see_special_tokens_and_the_user_does_not(stop, expected):
    assert read(OutputParser([stop]), with_special("a <|end|>b c", ["<|end|>"])) == [expected]


@pytest.mark.parametrize(
    ("stop", "expected"), [("</tool_call>", [FOUND]), (".", [Broken("f"), CALL[: CALL.index(".")]])]
)
def test_a_stop_string_cuts_a_call_short_unless_it_is_the_closing_tag(stop, expected):
    parser = parser_of(Hermes(), stops=[stop])
    assert read(parser, CALL + CALL) == expected
    assert parser.has_called == (FOUND in expected)


@pytest.mark.parametrize(
    ("thoughts", "text", "expected"),
    [
        (MAY_OPEN, "\n<think>\nLet me\n\n see.\n</think>\n\nHi.\n", [Thought("Let me\n\n see."), "Hi.\n"]),
        (OPEN, "a < b </thin\n</think>\n\nHi </think>", [Thought("a < b </thin"), "Hi </think>"]),
        (MAY_OPEN, "<think>\n\n</think>\n\nHi.", ["Hi."]),
        (MAY_OPEN, "I strip <think> tags.</think>", ["I strip <think> tags.</think>"]),
        (MAY_OPEN, " <thin", [" <thin"]),
        (MAY_OPEN, "<think>It was cut \n", [Thought("It was cut")]),
        (OPEN, "It was cut </thi", [Thought("It was cut </thi")]),
        (OPEN, f"{CALL}</think>\n\n{CALL}", [Thought(CALL), FOUND]),
        (Thoughts(are_open=True, have_text=True), " and so.</think>Hi.", [Thought(" and so."), "Hi."]),
        (Thoughts("[THINK]", "[/THINK]"), "[THINK]a[0][/THINK]b", [Thought("a[0]"), "b"]),
    ],
    ids=range(10),
)
def test_thoughts_come_apart_from_the_answer(thoughts, text, expected):
    assert read(thinker(thoughts), text) == read(thinker(thoughts), [text]) == expected


def test_thoughts_whose_tags_are_special_tokens():
    fragments = with_special("<think>\na<|end|>b\n</think>\n\nc<|end|>", [*TAGS, "<|end|>"])
    assert read(thinker(), fragments) == [Thought("ab"), "c"]
    assert read(thinker(splits=False), fragments) == ["\nab\n\n\nc"]


@pytest.mark.parametrize(("thoughts", "opening"), [(MAY_OPEN, "<think>"), (OPEN, ""), (None, "<think>")])
def test_thoughts_that_stay_in_the_text_have_no_calls(thoughts, opening):
    text = f"{opening}\n{CALL}\n</think>"
    assert read(thinker(thoughts, splits=False), f"{text}\n\n{CALL}") == [text, FOUND]


@pytest.mark.parametrize(
    ("stop", "splits", "expected"),
    [
        ("\n", True, [Thought("a\nb"), "c"]),
        ("</think>", True, [Thought("a\nb")]),
        ("\n", False, ["<think>a"]),
    ],
)
def test_stop_strings_apply_to_thoughts_only_if_those_are_in_the_text(stop, splits, expected):
    parser = thinker(stops=[stop], splits=splits)
    assert read(parser, "<think>a\nb</think>\n\nc\nd") == expected
    assert parser.stop_string == stop


def test_thoughts_stream_and_the_answer_after_them_needs_no_parsing():
    parser = OutputParser((), None, MAY_OPEN, splits_thoughts=True)
    assert pushed(parser, ["<think>", "\n", "a", " b", "\n"]) == [Thought("a"), Thought(" b")]
    assert (parser.is_thinking, parser.is_plain) == (True, False)
    assert pushed(parser, ["</think>", "\n\n", "c"]) == [Text("c")]
    assert (parser.is_thinking, parser.is_plain) == (False, True)


@given(
    data=st.data(),
    thoughts=st.sampled_from([MAY_OPEN, OPEN]),
    text=st.lists(st.sampled_from([*TAGS, "</thi", "<", " ", "\n", "a", "안", CALL]), max_size=9).map("".join),
    stops=st.lists(st.sampled_from(["a ", "\n", "</think>"]), max_size=1),
)
def test_thoughts_are_the_same_for_any_cuts(data, thoughts, text, stops):
    for splits in (True, False):
        whole = read(thinker(thoughts, stops, splits), [text])
        assert read(thinker(thoughts, stops, splits), cut_anywhere(data, text)) == whole
        assert read(thinker(thoughts, stops, splits), text) == whole
    assert "".join(read(OutputParser((), None, thoughts), cut_anywhere(data, text))) == text
