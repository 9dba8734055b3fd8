"""Decodes on a backend with drafts, and checks that they change no token, log-probability or cache entry."""

import random
from array import array
from dataclasses import dataclass, replace

import numpy as np

from kogtune.engine.backends.batch import Draft, Lookup
from kogtune.engine.speculation.drafter import Drafter
from kogtune.engine.speculation.ngram import look_up
from kogtune.engine.speculation.speculator import Speculator
from tests.support import batches

VOTERS = 1024  # in a longer context, the kernel counts only some of the matches


class Oracle(Drafter):
    """Drafts from replies that are already known, with a wrong token now and then."""

    def __init__(self, sequences, vocab, accuracy=0.8):
        self._sequences, self._vocab, self._accuracy, self._draws = sequences, vocab, accuracy, random.Random(0)

    def propose(self, requests):
        return [Draft(self._draft(state.tokens.tolist(), count)) for _, state, count in requests]

    def prior(self, evidence):
        return 0.99

    def _draft(self, tokens, count):
        whole = next(it for it in self._sequences if it[: len(tokens)] == tokens)
        right = [*whole[len(tokens) :], *[0] * count][:count]  # a draft may go on past an end token
        return [it if self._draws.random() < self._accuracy else (it + 1) % self._vocab for it in right]


@dataclass
class Script:
    """A grammar, and its matcher, that forces these tokens. A fork fails at the token `fragile`."""

    tokens: tuple
    fragile: int | None = None
    is_fork: bool = False
    error: str | None = None

    def matcher(self):
        return replace(self)

    def fork(self):
        return replace(self, is_fork=True)

    def consume(self, token):
        assert token == self.tokens[0]
        self.tokens, self.error = self.tokens[1:], "too complex" if self.is_fork and token == self.fragile else None

    def fill_mask(self, words):
        token = 0 if self.error else self.tokens[0]
        words[:] = 0
        words.view(np.uint32)[token // 32] = 1 << token % 32

    def forced_tokens(self):
        return list(self.tokens)


def plain_replies(kernel, requests):
    """Return what `check_drafts` compares: each reply's tokens and log-probabilities, and what it left in the cache."""
    entries = batches.prefilled(kernel, requests)
    return results(kernel, entries, batches.outputs_of(kernel, entries))


def oracle_for(kernel, requests, expected, accuracy=0.8):
    sequences = [[*it[0], *(token for token, _ in reply)] for it, (reply, _) in zip(requests, expected, strict=True)]
    return Oracle(sequences, kernel.placement.spec.dims.vocab, accuracy)


def check_drafts(kernel, requests, expected, drafter):
    """Decode the requests together with a drafter. Return how many drafts were accepted, and how many rejected."""
    entries, speculator = batches.prefilled(kernel, requests, seed=1), Speculator(kernel, drafter)
    speculator._cost.record = lambda *_: setattr(speculator._cost, "_plain", True)  # so that no timing matters
    speculator._cost._assumed = 0.001
    states = [speculator.new_state(prompt) for prompt, *_ in requests]
    replies, accepted, drafted = [[] for _ in requests], 0, 0
    for outputs in speculator.run(entries, states):
        for output in outputs:
            replies[output.entry].append(output)
        by_entry = {output.entry: output.drafted for output in outputs}
        accepted, drafted = accepted + len(outputs) - len(by_entry), drafted + sum(by_entry.values())
    assert results(kernel, entries, replies) == expected
    return accepted, drafted - accepted


def check_lookups(kernel, request, expected, least_matches):
    """Decode in launches that draft for themselves, and compare each draft with the host's. Return the drafts."""
    [entry], tokens = batches.prefilled(kernel, [request], seed=2), array("i", request[0])
    reply, drafts = [], []
    while len(reply) < len(expected[0]):
        rest = batches.after(entry, [output.token for output in reply])
        lookup = Lookup(np.array(tokens), least_matches[: rest.sampler.max_tokens - 1])
        for outputs, checked, _ in kernel.verify([rest], [Draft()], 1000, [lookup]):
            if (draft := checked[0]).tokens and len(request) == 2 and len(tokens) <= VOTERS:
                assert draft == look_up(np.array(tokens), len(draft.tokens))
                assert draft.match >= least_matches[len(draft.tokens) - 1]
            tokens.extend(output.token for output in outputs)
            reply += outputs
            drafts.append(draft)
    assert results(kernel, [entry], [reply]) == [expected]
    return drafts


def results(kernel, entries, replies):
    return [
        ([(output.token, output.logprobs) for output in reply], batches.written(kernel, entry, len(reply)))
        for entry, reply in zip(entries, replies, strict=True)
    ]
