"""Drafts on a GPU: a reply, its log-probabilities and its cache have the same bits with them and without."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from kogtune import Engine
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.sampling.sampler import Sampler
from kogtune.engine.speculation.ngram import NgramDrafter
from tests.support.checkpoints import random_ids
from tests.support.drafts import Script, check_drafts, check_lookups, oracle_for, plain_replies
from tests.support.processors import every_kind
from tests.support.servers import in_a_thread

pytestmark = pytest.mark.gpu

FEW = tuple((token, 60.0) for token in (1, 2, 3))  # keeps a reply among three tokens, so that n-grams are often right
CASES = {
    "groups-of-three": ("llama3", {}, {"copies": 2, "split_positions": 64}),
    "window-and-counter": ("mistral", {}, {"protocol": "counter", "programs": 7, "split_positions": 64}),
    "mixed-windows": ("qwen2", {}, {"split_positions": 64}),
    "normed-heads": ("qwen3", {"quantize": "int4"}, {"split_positions": 64, "programs": 24}),
    "wide-heads-in-a-window": ("one-kv-head", {}, {"split_positions": 64, "programs": 16}),
    "float16": ("ragged", {"dtype": "float16", "quantize": "fp8"}, {"split_positions": 128, "programs": 9}),
    "experts": ("qwen3-moe", {}, {"split_positions": 64}),
    "ranks": ("split-llama", {"devices": [0, 0]}, {"split_positions": 64}),
    "laneformer": ("lanes-eight", {}, {}),
}


def repetitive(length):
    return random.Random(length).choices([1, 2, 3], k=length)


@pytest.mark.parametrize("case", CASES)
def test_drafts_change_no_bit(model, backend, case):
    name, options, changes = CASES[case]
    target = resolve(Options(model(name), backend=backend, max_batch=8, max_context=2048, **options))
    kernel, vocab = target.load()[0], target.placement.spec.dims.vocab
    kernel.configure(replace(kernel.default_config(target.placement), **changes))

    kinds = every_kind(vocab, 60)
    long = [[(random_ids(length, 50), Sampler(200, 1.0, length, logprobs=1))] for length in (40, 600, 1800)]
    for requests in (*long, *([kind] for kind in kinds), kinds[:3], [*long[2], *kinds[3:6]], kinds[1:]):
        expected = plain_replies(kernel, requests)
        accepted, rejected = check_drafts(kernel, requests, expected, oracle_for(kernel, requests, expected))
        assert accepted + rejected or len(expected[0][0]) <= 3

    requests = [(repetitive(50 + 400 * row), Sampler(500, 3.0, row, logit_bias=FEW, top_k=row)) for row in range(4)]
    expected = plain_replies(kernel, requests)
    assert all(check_drafts(kernel, requests, expected, NgramDrafter()))
    drafts = check_lookups(kernel, requests[0], expected[0], [2, 4, 5, 5, 6, 6, 7])
    assert len({len(draft.tokens) for draft in drafts}) > 4
    check_lookups(kernel, requests[3], expected[3], [1] * 7)

    forced = [3], Sampler(40), Script(tuple(range(5, 50)), fragile=20)
    assert len(check_lookups(kernel, forced, plain_replies(kernel, [forced])[0], [16] * 7)) < 10


def test_an_engine_drafts_with_a_second_model_and_its_own_noise(model, backend):
    folder, prompts = model("tiny"), [random_ids(length, 50) for length in (5, 70, 300)]
    plain, drafting = (Engine(folder, backend=backend, max_batch=4, speculate=it) for it in ("off", folder))
    for temperature in (0.0, 1.0):
        expected, replies = (it.generate_many(prompts, 40, temperature, 1, ignore_end=True) for it in (plain, drafting))
        assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in expected]
        assert sum(40 - reply.steps for reply in replies) > 0.9 * sum(reply.drafted_tokens for reply in replies) - 6


def test_a_servers_answers_are_the_same_with_each_drafter(tmp_path):
    shape, key = "shape:smollm2-135m", "a key that is long enough to be forced"
    schema = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    typed = {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}}
    few = {"logit_bias": dict.fromkeys(map(str, b"abc"), 60), "temperature": 2}
    kinds = {}, typed, typed | {"temperature": 1}, few | {"stop": "abcab"}, few | {"logprobs": True, "top_p": 0.9}

    def ask(served, number):
        body = {"messages": [{"role": "user", "content": "abc" * (1 + number**2)}], "max_tokens": 50 + 10 * number}
        body |= {"temperature": 0, "seed": number, "prompt_cache_key": str(number), **kinds[number % len(kinds)]}
        status, answer = served.ask(body, "/v1/chat/completions")
        assert status == 200, answer
        return answer["choices"], answer["usage"]

    answers, accepted = [], []
    for speculate in ("off", "auto", shape):
        options = {"device": "cuda", "max_context": 4096, "speculate": speculate}
        with in_a_thread(shape, tmp_path / "store.duckdb", **options) as served, ThreadPoolExecutor(3) as pool:
            answers.append(list(pool.map(ask, [served] * 30, range(30))))
            accepted.append(served.metric("kogtune_accepted_tokens_total") > 0)
    assert answers[0] == answers[1] == answers[2]
    assert accepted == [False, True, True]
