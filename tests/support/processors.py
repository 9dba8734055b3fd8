"""Checks a monokernel's logits processors and log-probabilities against their torch twins."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from kogtune.engine.sampling.logprobs import token_logprobs
from kogtune.engine.sampling.processor import LogitsProcessor
from kogtune.engine.sampling.sampler import Sampler
from tests.support import batches
from tests.support.servers import until


@dataclass
class Sieve:
    """A grammar, and its matcher, that allows a quarter of the tokens. Which ones depends on the reply so far."""

    history: tuple = ()
    error = None

    def matcher(self):
        return Sieve()

    def consume(self, token):
        self.history += (token,)

    def fill_mask(self, words):
        halves = np.random.default_rng([1, *self.history]).integers(-(2**31), 2**31, (2, len(words)), np.int32)
        words[:] = halves[0] & halves[1] | 1

    def fork(self):
        return replace(self)

    def forced_tokens(self):
        return []


def every_kind(vocab, steps):
    """Return a batch of requests that together use each processor, alone and with the others."""
    last, ends = vocab - 1, frozenset(range(0, vocab, 2))
    # The bias keeps a reply among a few tokens, so that they repeat and the penalties matter.
    few = tuple((token, 20.0) for token in (1, vocab // 2, last))
    penalties = {"presence_penalty": 1.5, "frequency_penalty": 2.0, "repetition_penalty": 1.1}
    return [
        ([1, 5], Sampler(steps, logit_bias=few, logprobs=3, **penalties)),
        ([2], Sampler(steps, 1.0, 1, top_k=5, top_p=0.9, min_p=0.01, logprobs=0, **penalties), Sieve()),
        ([3], Sampler(steps, 1.0, 2, ends, logit_bias=((2, 100.0),), min_tokens=2)),
        ([4], Sampler(steps, 1.0, 3), Sieve()),
        ([5], Sampler(steps, 1.0, 4)),
        ([6], Sampler(steps, 1.0, 5, top_p=0.8, logprobs=20)),
        ([last, 7], Sampler(steps, logit_bias=few, presence_penalty=-2.0, repetition_penalty=0.5)),
        ([8], Sampler(steps, logit_bias=few, frequency_penalty=2.0), Sieve()),
    ]


def check_with_twins(kernel, requests):
    """Decode the requests together. Given the kernel's logits, torch must choose the same tokens."""
    replies = batches.outputs_of(kernel, batches.prefilled(kernel, requests))
    for (prompt, sampler, *grammar), reply in zip(requests, replies, strict=True):
        tokens = [output.token for output in reply]
        assert not sampler.goes_on(len(tokens), tokens[-1])
        twin = LogitsProcessor(sampler, prompt, kernel.placement.spec.dims.vocab, *grammar)
        each_logits = kernel.logits([*prompt, *tokens[:-1]], len(prompt) - 1)
        for position, (logits, output) in enumerate(zip(each_logits, reply, strict=True), len(prompt) - 1):
            assert output.token == sampler.choose(twin(logits), position)
            twin.advance(output.token)
            if sampler.logprobs is None:
                assert output.logprobs is None
            else:
                _check_logprobs(output.logprobs, logits, output.token, sampler.logprobs)
    return replies


def check_late_masks(kernel, monkeypatch):
    """Hold back each mask until the kernel has given up on it. Every step then takes a launch, and none is lost."""
    request, send, late = ([4], Sampler(3, 1.0, logprobs=1), Sieve()), kernel._mailbox._send_masks, []
    expected = batches.outputs_of(kernel, batches.prefilled(kernel, [request]))

    def send_late():
        if kernel._mailbox._step and kernel._mailbox.live:
            until(kernel._launcher.has_ended)
            late.append(kernel._mailbox._step)
        send()

    monkeypatch.setattr(kernel._mailbox, "_send_masks", send_late)
    assert batches.outputs_of(kernel, batches.prefilled(kernel, [request])) == expected
    assert late == [1, 1]


def _check_logprobs(found, logits, token, count):
    [expected] = token_logprobs(logits[None], [token], count)
    assert (found.id, found.logprob) == (token, pytest.approx(expected.logprob, abs=1e-4))
    assert [value for _, value in found.top] == pytest.approx([value for _, value in expected.top], abs=1e-4)
    # Tied tokens may come in either order.
    assert [logits[it] for it, _ in found.top] == [logits[it] for it, _ in expected.top]
    assert len(dict(found.top)) == len(found.top)
