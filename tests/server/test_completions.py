"""Sampling fields, several choices, log-probabilities and the tokenizer's routes, on a tiny model that really runs."""

import json
import math
from functools import partial

import pytest
import torch
import transformers

from kogtune.engine.sampling.logprobs import TokenLogprobs
from kogtune.engine.text.tokenizer import ByteTokenizer
from kogtune.server import body
from kogtune.server.openai.logprobs import chat_logprobs
from kogtune.server.openai.requests import CompletionBody
from tests.support.checkpoints import transformers_logits
from tests.support.servers import Script, in_a_thread, until

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Hello"}]
SHORT = {"prompt": "Hello", "max_tokens": 4}
MIXED = 'Say "안녕" 👩‍🔬<|im_end|> twice'


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    db = tmp_path_factory.mktemp("store") / "store.duckdb"
    with in_a_thread(model("talker"), db, name=["it", "other/name"], queue=1, max_batch=3, dtype="float32") as served:
        yield served


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model("talker"))


def answer(served, body, path="/v1/completions"):
    status, found = served.ask(body, path)
    assert status == 200, found
    return found


def texts(served, body):
    return [choice["text"] for choice in answer(served, body)["choices"]]


def test_bias_penalties_and_stop_tokens_reach_the_sampler(served, tokenizer):
    [yes], [no], end = tokenizer.encode(" yes"), tokenizer.encode(" no"), tokenizer.eos_token_id
    biased = SHORT | {"logit_bias": {yes: 100}}
    assert texts(served, biased) == [" yes" * 4]
    assert texts(served, biased | {"stop_token_ids": [yes]}) == [""]
    assert texts(served, SHORT | {"logit_bias": {end: 100, no: 50}, "min_tokens": 2}) == [" no no"]
    assert texts(served, SHORT | {"logit_bias": {yes: 100, no: 50}, "repetition_penalty": 1000})[0][:4] == " yes"
    penalties = {"presence_penalty": 0.5, "frequency_penalty": -1, "repetition_penalty": 1.5}
    [choice] = served.engine.inputs.choices(CompletionBody.parse(json.dumps(SHORT | penalties).encode()))
    assert {name: getattr(choice.request.sampler, name) for name in penalties} == penalties


def test_choices_differ_and_repeat_and_the_first_is_the_only_one_of_n_1(served):
    sampled = SHORT | {"temperature": 1, "seed": 3}
    five = texts(served, sampled | {"n": 5})  # more than the batch and the queue hold
    assert len(set(five)) == 5
    assert texts(served, sampled | {"n": 5}) == five
    assert texts(served, sampled) == five[:1]
    assert texts(served, sampled | {"seed": 4})[0] not in five


def test_a_list_of_prompts_streams_what_each_would_get_alone(served):
    prompts, sampled = ["One", "And then two"], SHORT | {"temperature": 1, "seed": 3, "n": 2}
    alone = [answer(served, sampled | {"prompt": prompt}) for prompt in prompts]
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = answer(served, sampled | options | {"prompt": prompts})
    streamed = [[it for chunk in chunks for it in chunk["choices"] if it["index"] == index] for index in range(4)]
    expected = [choice["text"] for whole in alone for choice in whole["choices"]]
    assert ["".join(it["text"] for it in choice) for choice in streamed] == expected
    assert [choice[-1]["finish_reason"] for choice in streamed] == ["length"] * 4
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (4, 16)


def test_choices_share_their_prompts_prefill(served):
    before = served.metric("kogtune_cached_tokens_total")
    usage = answer(served, {"prompt": list(range(500, 629)), "max_tokens": 1, "n": 3})["usage"]
    assert (usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (129, 0)
    assert served.metric("kogtune_cached_tokens_total") - before == 2 * 128


def test_many_choices_take_a_batch_of_places_and_free_them_when_the_client_leaves(served, monkeypatch):
    script = Script(served, monkeypatch, "one two", free=0)
    with served.sending(SHORT | {"n": 100}):
        assert script.began.wait(60)
        with served.sending(SHORT | {"n": 2}):
            served.until_admitted(2)
            assert served.ask(SHORT)[0] == 429
    served.until_admitted(0)
    script.let_go.set()
    until(lambda: not served.metric("kogtune_requests_running"))
    assert script.made <= 3


def test_echoed_logprobs_are_those_of_transformers(served, model, tokenizer):
    asked = {"prompt": MIXED, "echo": True, "logprobs": 2, "max_tokens": 0}
    whole, ids = answer(served, asked), tokenizer.encode(MIXED)
    [choice] = whole["choices"]
    found, exact = choice["logprobs"], transformers_logits(model("talker"), ids, torch.float32).log_softmax(1)[:-1]
    assert (choice["text"], choice["finish_reason"], whole["usage"]["completion_tokens"]) == (MIXED, "length", 0)
    assert (found["token_logprobs"][0], found["top_logprobs"][0]) == (None, None)
    assert found["token_logprobs"][1:] == pytest.approx(exact[range(len(exact)), ids[1:]].tolist(), abs=1e-4)
    for top, row, token in zip(found["top_logprobs"][1:], exact, found["tokens"][1:], strict=True):
        assert list(top.values())[:2] == pytest.approx(row.topk(2).values.tolist(), abs=1e-4)
        assert token in top
    spelled = [it for it in zip(found["tokens"], found["text_offset"], strict=True) if not it[0].startswith("bytes:")]
    assert 3 < len(spelled) < len(ids)
    assert all(MIXED.startswith(token, offset) for token, offset in spelled)
    assert answer(served, asked | {"prompt": ids})["choices"] == [choice]


@pytest.mark.parametrize("prompt", ["Hi", "word " * 70])
def test_a_completions_logprobs_stream_as_they_come_whole(served, prompt):
    asked = SHORT | {"prompt": prompt, "echo": True, "logprobs": 0, "stop": "never ends"}
    whole = answer(served, asked)
    [choice] = whole["choices"]
    pieces = [chunk["choices"][0] for chunk in answer(served, asked | {"stream": True})]
    assert "".join(it["text"] for it in pieces) == choice["text"] == prompt + texts(served, asked | {"echo": False})[0]
    for key, values in choice["logprobs"].items():
        assert [value for it in pieces if it["logprobs"] for value in it["logprobs"][key]] == values
        assert len(values) == whole["usage"]["total_tokens"]


@pytest.mark.parametrize("forced", [" yes", "🔬", "<|im_end|>"])
def test_a_chat_has_logprobs_for_every_token_even_if_it_has_no_text(served, tokenizer, forced):
    token = tokenizer.encode(forced)[0]
    create = partial(served.client().chat.completions.create, model="it", messages=MESSAGES, max_tokens=3)
    create = partial(create, logprobs=True, top_logprobs=5, logit_bias={token: 100})
    create()  # so that both of the next have the same cached prefix
    whole = create()
    entries = whole.choices[0].logprobs.content
    assert [it for chunk in create(stream=True) if (new := chunk.choices[0].logprobs) for it in new.content] == entries
    assert len(entries) == whole.usage.completion_tokens
    for entry in entries:
        assert entry.bytes and forced.encode().startswith(bytes(entry.bytes))
        assert len(top := [it.logprob for it in entry.top_logprobs]) == 5
        assert entry.logprob < top[4] and top == sorted(top, reverse=True)  # the model's own, before the bias


def test_an_impossible_token_is_still_json():
    text = chat_logprobs(ByteTokenizer(), [TokenLogprobs(ord('"'), -math.inf, ((200, math.nan),))])
    top = [{"token": r"bytes:\xc8", "bytes": [200], "logprob": -9999}]
    assert json.loads(text)["content"] == [{"token": '"', "bytes": [34], "logprob": -9999, "top_logprobs": top}]


def test_a_cache_salt_separates_like_a_key(served):
    def cached(**keys):
        usage = answer(served, {"prompt": [4, 3, 2, 1], "max_tokens": 1} | keys)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(cache_salt=salt) for salt in ("a", "a", "b", "", None)] == [0, 3, 0, 0, 3]
    assert cached(cache_salt="a", prompt_cache_key="b") == 0


def test_every_name_is_listed_and_a_reply_has_the_one_asked_for(served):
    assert [it["id"] for it in answer(served, None, "/v1/models")["data"]] == ["it", "other/name"]
    assert answer(served, None, "/v1/models/other/name")["id"] == "other/name"
    assert [answer(served, SHORT | {"model": name})["model"] for name in ("other/name", None)] == ["other/name", "it"]


def test_an_unknown_field_is_ignored_with_one_warning_that_is_safe_to_log(served, warnings, monkeypatch):
    monkeypatch.setattr(body, "_unknown_fields", body._UnknownFields())
    for _ in range(2):
        assert texts(served, SHORT | {"wizardry\n\x1b": "secret", "user": "me"}) == texts(served, SHORT)
    assert warnings() == [r"Ignoring the unknown request field 'wizardry\n\x1b'."]
    answer(served, SHORT | {f"{number}" + "x" * 1000: 1 for number in range(200)})
    assert len(warnings()) == 100
    assert max(map(len, warnings())) < 200


def test_tokenize_and_detokenize_agree_with_the_tokenizer(served, tokenizer):
    ids = tokenizer.encode(MIXED)
    found = answer(served, {"prompt": MIXED, "add_special_tokens": False, "return_token_strs": True}, "/tokenize")
    assert (found["tokens"], found["count"], found["max_model_len"]) == (ids, len(ids), 2048)
    assert found["token_strs"][-2:] == ["<|im_end|>", " twice"]
    assert answer(served, {"tokens": ids}, "/detokenize") == {"prompt": MIXED}
    assert [answer(served, {"prompt": "1" * size}, "/tokenize")["count"] for size in (0, 3000)] == [0, 3000]
    usage = answer(served, {"messages": MESSAGES, "max_tokens": 1}, CHAT)["usage"]
    assert answer(served, {"messages": MESSAGES}, "/tokenize")["count"] == usage["prompt_tokens"]


@pytest.mark.parametrize(
    ("text", "added", "bare"), [("Hi", "<|im_start|>Hi", "Hi"), ("<|im_start|>Hi", "<|im_start|>Hi", "<|im_start|>Hi")]
)
def test_tokenize_can_leave_out_the_bos(served, tokenizer, monkeypatch, text, added, bare):
    def with_bos(text):
        return tokenizer.encode("<|im_start|>" + text.removeprefix("<|im_start|>"))

    monkeypatch.setattr(served.engine.core.target.tokenizer, "encode", with_bos)
    found = [answer(served, {"prompt": text, "add_special_tokens": it}, "/tokenize")["tokens"] for it in (True, False)]
    assert list(map(tokenizer.decode, found)) == [added, bare]


@pytest.mark.parametrize(
    ("path", "asked", "status", "cause"),
    [
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "\ud800"}, 400, "not valid Unicode"),
        ("/tokenize", {"messages": [{"role": "user", "content": "\ud800"}]}, 400, "not valid Unicode"),
        ("/tokenize", {"prompt": "x" * 300_000}, 400, "at most 262,144"),
        ("/tokenize", {"prompt": "x", "model": "gpt-4"}, 404, "gpt-4"),
        ("/detokenize", {"tokens": [10**30]}, 400, "outside the vocabulary"),
        ("/detokenize", {"tokens": ["a"]}, 400, "tokens[0]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_tokenizers_routes_refuse_bad_input(served, path, asked, status, cause):
    found, refusal = served.ask(asked, path)
    assert found == status
    assert cause in refusal["error"]["message"]
