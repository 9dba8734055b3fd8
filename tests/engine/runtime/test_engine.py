"""What callers can rely on, on every backend."""

import gc
import json
import multiprocessing
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch

from kogtune import Engine, KogtuneError
from kogtune.engine.loader.shapes import SHAPES
from kogtune.engine.parallel.placement import Placement
from kogtune.engine.runtime.request import make_request
from kogtune.engine.sampling.params import SamplingParams
from kogtune.engine.sampling.sampler import Sampler
from tests.support.checkpoints import random_ids
from tests.support.markers import slow_case

PROMPT = [7, 8, 9]


@pytest.fixture
def engine(model, device):
    return Engine(model("llama2"), device, max_context=64)


def test_a_reply_ends_at_max_tokens_or_when_the_context_is_full(engine):
    reply = engine.generate(PROMPT, 5)
    assert (len(reply.token_ids), reply.finish_reason) == (5, "length")
    assert len(engine.generate(PROMPT, 10**12).token_ids) == 61
    assert len(engine.generate([1] * 63).token_ids) == 1
    with pytest.raises(KogtuneError, match=r"64 tokens.*raise --max-context"):
        engine.generate([1] * 64)


def test_any_of_several_end_tokens_stops_the_reply(engine, edited, device):
    free = engine.generate(PROMPT, 20, 2.0, seed=1).token_ids
    folder = edited("llama2", eos_token_id=free[12])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [10**9, free[6]]}))
    stopping = Engine(folder, device, max_context=64)
    reply = stopping.generate(PROMPT, 20, 2.0, seed=1)
    assert (reply.token_ids, reply.finish_reason) == (free[:7], "stop")
    assert stopping.generate(PROMPT, 20, 2.0, seed=1, ignore_end=True).token_ids == free


def test_a_seed_repeats_a_sample_and_nothing_else_does(engine):
    first, again, other, unseeded, unseeded_again = (
        engine.generate(PROMPT, 20, 1.0, seed).token_ids for seed in (-3, -3, 4, None, None)
    )
    assert first == again != other
    assert unseeded != unseeded_again


@pytest.mark.parametrize("temperature", [0.5, 2.0])
@pytest.mark.parametrize("vary", ["seed", "position"])
def test_samples_follow_the_softmax(temperature, vary):
    logits, draws = torch.linspace(0, 2, 10), 4000
    settings = ((draw, 0) if vary == "seed" else (0, draw) for draw in range(draws))
    counts = np.bincount([Sampler(1, temperature, seed).choose(logits, at) for seed, at in settings], minlength=10)
    expected = draws * torch.softmax(logits / temperature, 0).numpy()
    assert ((counts - expected) ** 2 / expected).sum() < 27.9  # chi-squared, 9 degrees of freedom, p = 0.001


def test_a_closed_or_dropped_stream_is_cancelled(engine):
    expected = engine.generate(PROMPT, 30).token_ids
    with engine.stream(PROMPT, 30) as stream:
        next(stream)
    assert (stream.reply().token_ids, stream.reply().finish_reason) == (expected[:1], "cancelled")
    for _ in engine.stream([5], 30):
        break
    assert engine.generate(PROMPT, 30).token_ids == expected


def test_a_half_read_stream_survives_later_requests(engine):
    expected = engine.generate(PROMPT, 30).token_ids
    half_read = engine.stream(PROMPT, 30)
    next(half_read)
    unread = engine.stream(PROMPT, 30)
    engine.logits([1, 2, 3, 4, 5])
    assert len(list(half_read)) == 29
    assert half_read.reply().token_ids == unread.reply().token_ids == expected


def test_each_thread_gets_its_own_reply(engine):
    def answer(token):
        return engine.generate([token], 12).token_ids

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(8))) == list(map(answer, range(8)))


@pytest.mark.parametrize(("name", "preemptions"), [("llama2", 1), slow_case("mistral", 0)])  # a window needs less
def test_replies_made_together_are_those_alone_even_after_preemption(model, device, monkeypatch, name, preemptions):
    monkeypatch.setattr(Placement, "pool_pages", 1 + 4)
    engine, options = Engine(model(name), device, max_context=160, max_batch=3), {"seed": 1, "ignore_end": True}
    prompts = [random_ids(length, 500, length) for length in (60, 58, 3)]
    together = engine.generate_many(prompts, 75, 1.0, **options)
    assert together[-1].queue_ms > together[0].first_token_ms
    assert engine._core.scheduler.stats().preemptions == preemptions
    engine._core.scheduler.warm_up().result()  # which empties the prefix cache
    assert [it.token_ids for it in together] == [engine.generate(it, 75, 1.0, **options).token_ids for it in prompts]


def test_generate_many_takes_each_kind_of_prompt_and_keeps_their_order(model):
    engine = Engine(model("talker"), "cpu", max_batch=2)
    prompts = ["Once upon", [{"role": "user", "content": "Hi"}], PROMPT]
    assert [it.text for it in engine.generate_many(iter(prompts), 4)] == [engine.generate(it, 4).text for it in prompts]
    assert engine.generate_many([]) == []


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [
        ("Hi", "a list of prompts, not str"),
        (None, "a list of prompts, not NoneType"),
        ([{"role": "user", "content": "Hi"}], "is a single message"),
        (PROMPT, "is a single token id"),
        ([PROMPT, []], r"prompts\[1\]: the prompt is empty"),
    ],
    ids=str,
)
def test_generate_many_refuses_bad_prompts_before_it_starts_any(model, monkeypatch, prompts, cause):
    engine = Engine(model("tiny"), "cpu")
    monkeypatch.setattr(engine._core.scheduler, "submit_all", lambda _: pytest.fail("submitted"))
    with pytest.raises(KogtuneError, match=cause):
        engine.generate_many(prompts)


def test_one_failure_in_generate_many_cancels_the_rest(model, monkeypatch):
    engine, has_raised, steps = Engine(model("tiny"), "cpu", max_batch=2), threading.Event(), []
    step = engine._core.backend._step
    monkeypatch.setattr(engine._core.backend, "prefill", lambda *_: 1 / 0)
    monkeypatch.setattr(
        engine._core.backend, "_step", lambda *it: (steps.append(it), has_raised.wait(60), step(*it))[2]
    )
    with pytest.raises(ZeroDivisionError):
        engine.generate_many([[1], PROMPT, [2], [3]], 50, ignore_end=True)
    has_raised.set()
    engine.generate([4], 1)
    assert len(steps) <= 2 + 1


def test_a_stream_outlives_its_engine(model):
    assert len(list(Engine(model("tiny"), "cpu").stream(PROMPT, 20, ignore_end=True))) == 20


@pytest.mark.parametrize(
    "call",
    [lambda it: it.generate(PROMPT, 50), lambda it: it.generate_many([PROMPT] * 3, 50), lambda it: it.logits([1] * 50)],
    ids=["reply", "many", "logits"],
)
def test_ctrl_c_cancels_the_work_without_waiting_for_its_step(model, monkeypatch, call):
    engine, is_handled = Engine(model("tiny"), "cpu"), threading.Event()
    expected, step, steps = engine.generate(PROMPT, 5).token_ids, engine._core.backend._step, []

    def slow_step(token, *rest):
        steps.append(token.start)
        while not is_handled.wait(0.1):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return step(token, *rest)

    def interrupt(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise KeyboardInterrupt

    signal.signal(signal.SIGUSR1, interrupt)
    monkeypatch.setattr(engine._core.backend, "_step", slow_step)
    with pytest.raises(KeyboardInterrupt):
        call(engine)
    is_handled.set()
    assert (engine.generate(PROMPT, 5).token_ids, len(steps)) == (expected, 1 + 5)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_use_a_cpu_engine_but_not_its_open_streams(model):
    engine, fork, has_forked = Engine(model("tiny"), "cpu"), multiprocessing.get_context("fork"), threading.Event()
    expected, (ours, theirs) = engine.generate(PROMPT, 5).token_ids, fork.Pipe()
    blocker, is_blocked = make_request(engine._core.target, [1], 1, SamplingParams()), threading.Event()
    engine._core.scheduler.submit(blocker, lambda _: (is_blocked.set(), has_forked.wait(60)))
    assert is_blocked.wait(60)
    stream = engine.stream(PROMPT, 5)

    def in_child():
        with pytest.raises(KogtuneError, match="before a fork"):
            stream.reply()
        theirs.send(engine.generate(PROMPT, 5).token_ids)

    (child := fork.Process(target=in_child, daemon=True)).start()
    has_forked.set()
    assert ours.poll(60)
    assert ours.recv() == stream.reply().token_ids == expected
    child.join()


@pytest.mark.parametrize(
    "call", [Engine.generate, lambda it, prompt: it.generate_many([prompt] * 3)], ids=["one", "many"]
)
def test_an_engine_is_freed_without_a_collection_even_after_a_failed_request(model, request, call):
    engine = Engine(model("tiny"), "cpu")
    backend = weakref.ref(engine._core.backend)
    backend()._step = lambda *_: 1 / 0
    gc.disable()
    request.addfinalizer(gc.enable)
    with suppress(ZeroDivisionError):
        pytest.fail(str(call(engine, PROMPT)))
    del engine
    assert backend() is None


def test_an_engine_made_in_inference_mode_works_outside_it(engine, model, device):
    with torch.inference_mode():
        other = Engine(model("llama2"), device, max_context=64)
    assert other.generate(PROMPT, 4).token_ids == engine.generate(PROMPT, 4).token_ids


def test_ids_come_in_any_sequence(engine):
    expected = engine.generate(PROMPT, 4).token_ids
    for ids in (tuple(PROMPT), np.array(PROMPT), torch.tensor(PROMPT)):
        assert engine.generate(ids, 4).token_ids == expected


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([512], "512 is outside"),
        ([-1], "-1 is outside"),
        ([], "empty"),
        ([[1, 2]], "flat list"),
        ([1.5], "flat list"),
        (None, "flat list"),
        (b"bytes", "flat list"),
        ([{"role": "user"}], "message 1"),
        (range(10**9), "doesn't fit"),
    ],
    ids=str,
)
def test_bad_prompts(model, prompt, cause):
    with pytest.raises(KogtuneError, match=cause):
        Engine(model("llama2"), "cpu").generate(prompt)


def test_a_shape_streams_text_and_says_that_it_is_random(kogtune, kogtune_json, monkeypatch):
    monkeypatch.setitem(SHAPES, "smollm2-135m", SHAPES["smollm2-135m"] | {"num_hidden_layers": 2})
    arguments = "generate", "shape:smollm2-135m", "héllo", "--max-tokens", 6, "--max-context", 64
    reply, printed = kogtune_json(*arguments), kogtune(*arguments)
    assert reply["random_weights"]
    assert reply["text"] == bytes(token % 256 for token in reply["token_ids"]).decode(errors="replace")
    assert printed.stdout_bytes.decode() == reply["text"] + "\n"
    assert "random weights" in printed.stderr
