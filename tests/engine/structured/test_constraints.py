"""Regexes, choices, grammars and thoughts, with every kind of tokenizer, and the limits on compiling and matching."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken
from transformers import LlamaTokenizer

from kogtune.engine.errors import ConstraintError
from kogtune.engine.structured import isolated
from kogtune.engine.structured.compiler import GrammarCompiler
from kogtune.engine.structured.constraints import Constraint, lark_json, lark_marker
from kogtune.engine.text.pretrained import PretrainedTokenizer
from kogtune.engine.text.synthetic import SyntheticTokenizer
from kogtune.engine.text.thoughts import Thoughts
from tests.engine.structured.walks import Walker

PAIR = {"type": "array", "prefixItems": [{"type": "string"}, {"type": "boolean"}], "minItems": 2, "maxItems": 2}
PADDING = 7
TEXT = st.text('ab "\\/|\n\t\x00\x7f{}%<>é😀\u2028', max_size=4)
REGEXES = st.recursive(
    st.text('ab /"\\.\né😀', min_size=1, max_size=2).map(re.escape) | st.sampled_from([r"\d", r"\w", "[^a/]", "."]),
    lambda inner: (
        st.builds("{}{}".format, inner, inner)
        | st.builds("({}|{})".format, inner, inner)
        | st.builds("({}){}".format, inner, st.sampled_from(["?", "*", "+", "{2}", "{1,3}"]))
    ),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def sentencepiece():
    """A tokenizer that drops a leading space, with tags both special and not, under a head that is wider than it."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    loaded = LlamaTokenizer({piece: index for index, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")])
    loaded.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>", "</tool_call>", "aaa")])
    loaded.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    return Walker(PretrainedTokenizer(loaded), len(loaded) + PADDING, [loaded.eos_token_id])


@pytest.fixture(scope="module", params=["walker", "sentencepiece"])
def each_walker(request):
    return request.getfixturevalue(request.param)


@settings(max_examples=40)
@given(REGEXES)
def test_a_reply_that_ends_matches_its_regex(each_walker, pattern):
    assert all(re.fullmatch(pattern, text, re.ASCII) for text in each_walker.texts(Constraint.regex(pattern)))


@settings(max_examples=40)
@given(st.lists(TEXT, min_size=1, max_size=4))
def test_the_replies_are_exactly_the_choices(each_walker, choices):
    constraint = Constraint.choice(choices)
    assert set(each_walker.texts(constraint)) <= set(choices)
    assert all(each_walker.accepts(constraint, choice) for choice in choices)


@pytest.mark.parametrize(
    "grammar",
    [
        'start: sum\nsum: DIGIT | "(" sum "+" sum ")"\nDIGIT: /[0-9]/  // a comment ends it',
        '\ufeffroot ::= sum\r\nsum ::= [0-9] | "(" sum "+" sum ")"\r\n',
    ],
    ids=["lark", "gbnf"],
)
def test_a_grammar_is_lark_or_gbnf_and_can_be_nested(walker, grammar):
    constraint = Constraint.grammar(grammar)
    assert [walker.accepts(constraint, text) for text in ("(1+(2+3))", "(1+2", "12")] == [True, False, False]
    assert walker.accepts(Constraint(f'start: "=" {constraint.expression}'), "=(1+2)")


def test_a_string_takes_no_tag_special_token_or_padding(sentencepiece):
    matcher = sentencepiece.compiler.compile(Constraint.json_schema({"type": "string"})).matcher()
    matcher.consume(*sentencepiece.spelled('"'))
    allowed, tokenizer = sentencepiece.allowed(matcher), sentencepiece.tokenizer
    assert {"<s>", "</tool_call>", "[THINK]"} <= set(tokenizer.markers)
    assert not allowed[list(tokenizer.markers.values())].any() and not allowed[-PADDING:].any()
    assert allowed[tokenizer.encode("aaa")[-1]]  # an added token that is ordinary text


def test_a_marker_is_its_token_or_its_text(each_walker):
    tokenizer = each_walker.tokenizer
    constraint = Constraint(f"start: {lark_json({'const': 1})} {lark_marker(tokenizer, '</tool_call>')}")
    assert each_walker.texts(constraint, 1) == ["1</tool_call>"]
    assert each_walker.accepts(constraint, "1</tool_call>") == (not tokenizer.markers)


@pytest.mark.parametrize("tags", [("<think>", "</think>"), ("[THINK]", "[/THINK]")], ids=["added", "special"])
@pytest.mark.parametrize("are_open", [False, True])
def test_an_answer_after_random_thoughts_is_valid(sentencepiece, tags, are_open):
    constraint = Constraint.json_schema(PAIR).after(Thoughts(*tags, are_open), sentencepiece.tokenizer)
    replies = [sentencepiece.tokenizer.spell(sentencepiece.tokens(constraint, seed)) for seed in range(20)]
    assert {tags[1] in reply for reply in replies} == {True, are_open}
    for reply in replies:
        assert list(map(type, json.loads(reply.split(tags[1])[-1]))) == [str, bool]


def test_thoughts_are_free_until_they_close(each_walker):
    constraint = Constraint.choice(["yes"]).after(Thoughts(are_open=True), each_walker.tokenizer)
    spelled, markers = each_walker.spelled, each_walker.tokenizer.markers
    closing = [markers["</think>"]] if markers else spelled("</think>")
    thoughts = spelled('no, {"é"\n</thin')
    assert each_walker.accepts(constraint, thoughts + closing + spelled("\n\nyes"))
    assert not each_walker.accepts(constraint, thoughts + spelled("yes"))
    assert not each_walker.accepts(constraint, thoughts + closing)
    assert not each_walker.accepts(constraint, spelled("</think>no") + closing + spelled("yes"))


@pytest.mark.parametrize(
    ("make", "argument", "cause"),
    [
        (Constraint.regex, "(a|b", "unclosed group"),
        (Constraint.regex, r"(a)\1", "backreferences"),
        (Constraint.regex, "a\\", "lone backslash"),
        (Constraint.regex, r"[^\s\S]", "no token can come next"),
        (Constraint.regex, "a" * 300_000, "the limit is"),
        (Constraint.choice, [], "one or more strings"),
        (Constraint.choice, "ab", "one or more strings"),
        (Constraint.grammar, "hello", "isn't valid GBNF"),
        (Constraint.grammar, "start: missing", 'unknown name: "missing"'),
        (Constraint.grammar, "start: <[5000]>", "5000"),
        (Constraint.grammar, 'start: a\na[stop="x"]: /.*/', "stop="),
        (Constraint.grammar, 'start: %json {"not": {}, "x-guidance": {"lenient": true}}', "not"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_refused_by_name(walker, make, argument, cause):
    with pytest.raises(ConstraintError, match=cause):
        walker.compiler.compile(make(argument))


def test_a_grammar_past_the_time_limit_is_stopped_and_holds_up_no_other(walker, monkeypatch):
    monkeypatch.setattr(isolated, "TIME_LIMIT_S", 1)
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(walker.compiler.compile, Constraint.regex("a?" * 130_000))
        assert walker.texts(Constraint.regex("meanwhile"), 1) == ["meanwhile"]
        with pytest.raises(ConstraintError, match="the regex takes more than 1 s"):
            slow.result()
    assert walker.texts(Constraint.regex("afterwards"), 1) == ["afterwards"]


def test_the_child_needs_neither_torch_nor_numpy():
    code = "import sys, kogtune.engine.structured.constraints; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_constraint_is_compiled_once_and_each_reply_has_its_own_matcher(walker):
    first, second = (walker.compiler.compile(Constraint.regex("ab")) for _ in range(2))
    assert first.start is second.start
    first.matcher().consume(ord("a"))
    assert walker.allowed(second.matcher())[ord("a")]


def test_a_matcher_that_fails_says_why_and_still_allows_a_token(walker):
    matcher = walker.compiler.compile(Constraint.regex("ab")).matcher()
    matcher.consume(ord("x"))
    assert walker.allowed(matcher).any()
    assert matcher.error.startswith("the reply can't go on under its constraint")


def test_a_reply_whose_masks_stay_slow_fails(walker, monkeypatch):
    clock = iter(range(0, 10_000, 20))
    monkeypatch.setattr("kogtune.engine.structured.matcher.thread_time", lambda: next(clock) / 1000)
    matcher, errors = walker.compiler.compile(Constraint.regex("a*")).matcher(), []
    for _ in range(30):
        walker.allowed(matcher)
        errors.append(matcher.error)
    assert errors[10] is None and "more than 10 ms a token" in errors[-1]


def test_a_stop_token_is_allowed_only_after_a_complete_reply(sentencepiece):
    compile_with, stop = partial(sentencepiece.compiler.compile, Constraint.regex("a")), 1
    matcher = compile_with([stop]).matcher()
    assert not sentencepiece.allowed(matcher)[stop]
    matcher.consume(*sentencepiece.spelled("a"))
    assert sentencepiece.allowed(matcher).nonzero()[0].tolist() == [stop, sentencepiece.tokenizer.end_token]
    with pytest.raises(ConstraintError, match=r"stop_token_ids has \d+, which is ordinary text"):
        compile_with(sentencepiece.spelled("}"))


@pytest.mark.parametrize("size", [300, 4096])
def test_a_synthetic_vocabulary_is_repeatable_distinct_and_starts_with_the_bytes(size):
    tokens, again = (list(map(SyntheticTokenizer(size).token_bytes, range(size))) for _ in range(2))
    assert tokens == again and len(set(tokens)) == size and b"".join(tokens[:256]) == bytes(range(256))


def test_a_fork_and_the_forced_tokens_leave_a_matcher_as_it_was():
    tokenizer = SyntheticTokenizer(1000)
    matcher = GrammarCompiler(tokenizer, 1000, [999]).compile(Constraint.regex("the été (cat|dog)")).matcher()
    before, after = np.zeros((2, 32), np.int32)
    matcher.fill_mask(before)
    forced = matcher.forced_tokens()
    assert tokenizer.spell(forced) == "the été "
    fork = matcher.fork()
    for token in (*forced, ord("d")):
        fork.consume(token)
    assert (tokenizer.spell(fork.forced_tokens()), fork.error) == ("og", None)
    fork.consume(ord("x"))
    matcher.fill_mask(after)
    assert (bool(fork.error), matcher.error, after.tolist()) == (True, None, before.tolist())
