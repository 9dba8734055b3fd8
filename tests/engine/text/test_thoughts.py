"""Tests of how a prompt tells whether its reply has thoughts."""

import pytest

from kogtune.engine.text.harmony import Channels
from kogtune.engine.text.thoughts import Thoughts, find_thoughts
from kogtune.engine.text.tokenizer import ByteTokenizer, NoTokenizer

THINKER = ByteTokenizer("{{ message.content.split('</think>')[-1] }}")
THINKER.special_tokens = frozenset([0])  # it begins a turn


@pytest.mark.parametrize(
    ("prompt", "is_continued", "expected"),
    [
        ("What is <think>?\0assistant\n", False, Thoughts()),
        ("\0assistant\n<think>\n", False, Thoughts(are_open=True)),
        ("\0assistant\n<think>\n\n</think>\n\n", False, None),
        ("\0assistant\n<think>\nLet me think for a while", True, Thoughts(are_open=True, have_text=True)),
        ("\0assistant\n<think>\nHm.\n</think>\n\nIt is", True, None),
        ("What is <think>?\0assistant\nIt is", True, None),
    ],
)
def test_the_prompt_decides_where_the_reply_starts(prompt, is_continued, expected):
    assert find_thoughts(THINKER, THINKER.encode(prompt), is_continued) == expected


def test_a_model_thinks_only_if_its_template_its_vocabulary_or_the_prompt_has_the_tags():
    tokenizer = ByteTokenizer()
    assert find_thoughts(tokenizer, tokenizer.encode("Hi.")) is find_thoughts(NoTokenizer(), [1, 2]) is None
    assert find_thoughts(tokenizer, tokenizer.encode("Hi.<think>")) == Thoughts(are_open=True)
    tokenizer.markers = {"[THINK]": 300, "[/THINK]": 301}
    assert find_thoughts(tokenizer, tokenizer.encode("Hi.")) == Thoughts("[THINK]", "[/THINK]")


def test_gemmas_prompt_may_open_its_thoughts_and_never_rules_them_out():
    tokenizer, tags = ByteTokenizer("<channel|>"), ("<|channel>thought", "<channel|>")
    prompts = "<|turn>model\n", "<tool_response|><|channel>thought\n", "<|channel>thought\n<channel|>"
    found = [find_thoughts(tokenizer, tokenizer.encode(prompt)) for prompt in prompts]
    assert found == [Thoughts(*tags), Thoughts(*tags, are_open=True), Thoughts(*tags)]


def test_a_reply_is_in_harmony_if_the_vocabulary_has_its_tokens_and_the_prompt_is_in_a_message():
    tokenizer = ByteTokenizer()
    header, text = tokenizer.encode("<|start|>assistant"), tokenizer.encode("It is")
    assert find_thoughts(tokenizer, header) is None
    tokenizer.markers = {"<|start|>": 300, "<|channel|>": 301, "<|message|>": 302}
    tokenizer.special_tokens = frozenset(tokenizer.markers.values())
    assert find_thoughts(tokenizer, header) == Channels()
    assert find_thoughts(tokenizer, text, continue_final_message=True) == Channels(is_in_answer=True)
    assert find_thoughts(tokenizer, text) is None
