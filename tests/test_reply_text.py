"""Stop strings and tool calls, for any way of cutting a reply into tokens."""

import json
from itertools import groupby, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune.engine.text import TextStream
from kogtune.server.stops import StopScanner
from kogtune.server.tools import CallReader, Llama3Reader, QwenReader, ToolCall, reader_for

CALL = '{"name": "f", "arguments": {"x": "안녕 😀"}}'
FOUND = ToolCall("f", '{"x": "안녕 😀"}')
LETTERS = "ab \n안녕😀👩‍🔬"
FRAGMENTS = [
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "</think>",
    f"<tool_call>\n{CALL}\n</tool_call>",
    CALL,
    *'{}<;" \na',
]


class Fragments:
    """A tokenizer whose tokens are these runs of bytes."""

    def __init__(self, runs):
        self._runs = runs

    def decode(self, token_ids):
        return b"".join(self._runs[token] for token in token_ids).decode(errors="replace")


def cut_anywhere(data, text):
    """The pieces that a stream yields if tokens end at any bytes."""
    raw = text.encode()
    cuts = sorted(data.draw(st.sets(st.integers(0, len(raw)))) | {0, len(raw)})
    runs = [raw[start:end] for start, end in pairwise(cuts)]
    stream = TextStream(Fragments(runs))
    return [*map(stream.push, range(len(runs))), stream.flush()]


def read(reader, pieces):
    events = [event for piece in pieces for event in reader.push(piece)] + list(reader.push("", is_last=True))
    runs = groupby(filter(None, events), key=lambda event: isinstance(event, str))
    return [event for is_text, run in runs for event in (["".join(run)] if is_text else run)]


@given(st.data(), st.text(LETTERS, max_size=25), st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3))
def test_streamed_text_ends_where_the_first_stop_string_is_completed(data, text, stops):
    start = data.draw(st.integers(0, len(text)))
    stops = [*stops, text[start : start + data.draw(st.integers(0, 6))]]
    endings = ((end, stop) for end in range(len(text) + 1) for stop in sorted(stops, key=len, reverse=True))
    expected = next((text[: end - len(stop)] for end, stop in endings if stop and text[:end].endswith(stop)), None)

    scanner, streamed = StopScanner(stops), ""
    for piece in cut_anywhere(data, text):
        if not scanner.has_stopped:
            streamed += scanner.push(piece)
    assert streamed + scanner.flush() == (text if expected is None else expected)
    assert scanner.has_stopped == (expected is not None)


def test_only_what_could_become_a_stop_string_is_held_back():
    scanner = StopScanner(["안녕하"])
    assert [scanner.push(piece) for piece in ("a안", "녕", "b안")] == ["a", "", "안녕b"]


@pytest.mark.parametrize("reader", [CallReader, QwenReader, Llama3Reader])
@given(data=st.data(), text=st.lists(st.sampled_from(FRAGMENTS), max_size=9).map("".join))
def test_calls_and_text_are_the_same_for_any_cuts_and_no_text_is_lost(reader, data, text):
    whole = read(reader({"f"}), [text])
    assert read(reader({"f"}), cut_anywhere(data, text)) == read(reader({"f"}), text) == whole
    if FOUND not in whole:
        assert "".join(whole) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>\n",
            ["Let me see.", FOUND, FOUND],
        ),
        (f"<tool_call>\n{CALL}", [FOUND]),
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
    ids=range(11),
)
def test_qwens_format(text, expected):
    assert read(QwenReader({"f"}), text) == (expected or [text])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f" {CALL}; {CALL}\n".replace("arguments", "parameters"), [FOUND, FOUND]),
        ('{"name": "Llama", "legs": 4}', None),
        (f"Call it like {CALL}", None),
        (f"{CALL} is how", None),
        (f"{CALL}; 3", None),
    ],
)
def test_llama_3s_format(text, expected):
    assert read(Llama3Reader({"f"}), text) == (expected or [text])


def test_thoughts_that_the_prompt_opened():
    reader, call = QwenReader({"f"}), f"<tool_call>{CALL}</tool_call>"
    reader.follow("assistant\n<think>\n")
    assert read(reader, f"{call}</think>{call}") == [f"{call}</think>", FOUND]


def test_llama_3_gets_one_call_to_a_message_and_each_result_after_its_call():
    def asking(*ids):
        return {"role": "assistant", "tool_calls": [{"id": it} for it in ids]}

    user, (a, b) = {"role": "user"}, ({"role": "tool", "tool_call_id": it} for it in "ab")
    arranged = Llama3Reader().arranged([user, asking("a", "b", "c"), b, a, user, asking("d")])
    assert arranged == [user, asking("b"), b, asking("a"), a, asking("c"), user, asking("d")]


def test_a_template_that_asks_for_another_format_has_no_reader():
    assert reader_for("{{ tools }} <tool_call><function=name>") is reader_for("{{ tools }} [TOOL_CALLS]") is None
