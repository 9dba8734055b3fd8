"""The scheduler over a real monokernel: a reply doesn't depend on what else the engine does."""

import math
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from kogtune import Engine
from kogtune.engine.backends.portable import PortableBackend
from kogtune.engine.parallel.placement import Placement
from kogtune.engine.runtime import policy
from kogtune.engine.runtime.request import make_request
from kogtune.engine.sampling.params import SamplingParams
from tests.support.checkpoints import random_ids
from tests.support.markers import slow_case

TIMEOUT_S = 300
SAMPLING = {"temperature": 1.0, "seed": 1}


@pytest.mark.parametrize(
    ("name", "device", "backend", "count"),
    [
        ("mini-shallow", "cpu", "portable", 4),
        slow_case("mini-qwen2", "cpu", "portable", 4),
        pytest.param("qwen2", "cuda", "portable", 300, marks=pytest.mark.gpu),
        pytest.param("qwen2", "cuda", "hopper", 300, marks=[pytest.mark.gpu, pytest.mark.hopper]),
    ],
)
def test_a_reply_is_the_same_alone_and_through_joins_aborts_logits_and_preemption(
    model, monkeypatch, name, device, backend, count
):
    pool_pages = Placement.pool_pages.fget
    monkeypatch.setattr(Placement, "pool_pages", property(lambda it: pool_pages(replace(it, max_batch=1))))
    monkeypatch.setattr(policy, "_admitted_length", lambda it: it.position + 1)  # so that a few steps fill the pool
    if device == "cpu":  # one CTA is enough here, and much quicker
        usual = PortableBackend.default_config
        monkeypatch.setattr(PortableBackend, "default_config", staticmethod(lambda it: replace(usual(it), programs=1)))
    engine = Engine(model(name), device, backend, max_context=64 + count, max_batch=3)
    scheduler, kernel = engine._core.scheduler, engine._core.backend
    monkeypatch.setattr(kernel, "replay", Mock(wraps=kernel.replay))
    for pool in (kernel._model.ranks[0].cache.keys, kernel._model.ranks[0].cache.values):
        pool.fill_(math.nan)

    prompts = [[first, *random_ids(length, 32)] for first, length in enumerate((61, 61, 1, 5))]
    requests = [make_request(engine._core.target, it, count, SamplingParams(**SAMPLING), True) for it in prompts]
    (first, second, joining, leaving), made, later = requests, {request: [] for request in requests}, []

    def client(request):
        def on_token(token):
            made[request].append(token.id)
            if request is leaving:
                scheduler.abort(leaving)
                later.extend([scheduler.submit(*client(joining)), scheduler.logits([1, 2, 3])])

        return request, on_token

    for run in scheduler.submit_all(map(client, (first, second, leaving))):
        run.result(TIMEOUT_S)
    _, logits = (it.result(TIMEOUT_S) for it in later)
    assert kernel.replay.called
    assert torch.equal(logits, engine.logits([1, 2, 3]))

    scheduler.warm_up().result()  # which empties the prefix cache
    for request in (joining, second, first):
        assert made[request] == engine.generate(request.prompt, count, ignore_end=True, **SAMPLING).token_ids
    resumed = engine.generate(prompts[0] + made[first][:2], count - 2, ignore_end=True, **SAMPLING)
    assert (resumed.cached_tokens, resumed.token_ids) == (63, made[first][2:])
