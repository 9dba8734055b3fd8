"""Checks of a loaded backend on a model with DeltaNet layers or an MTP head. The interpreter and a GPU share them."""

from array import array
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch

from kogtune.engine.backends.batch import Draft, Lookup
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.speculation.lengths import NEVER
from tests.support import batches, drafts
from tests.support.checkpoints import Rule
from tests.support.mtp import Oracle, oracle_logits


def check_mtp_logits(kernel, folder, token_ids, prefilled):
    """Hold the head's logits to the accuracy rule. With a depth of 1, they replace the model's in the records."""
    with patch("kogtune.engine.backends.arguments.mtp_depth", return_value=1):
        logits = kernel.logits(token_ids, prefilled)[:-1]
    rule = Rule(folder, token_ids, reference=oracle_logits)
    rule.check_logits(torch.cat((rule.exact[:prefilled], logits)), prefilled)


def check_prefill_after_decode(kernel, folder, token_ids, decoded):
    """Check that prefill takes over a state whose last updates are still in its log."""
    kernel.replay(TokenRun(token_ids[:decoded]))
    logits = torch.cat(list(kernel.prefill_logits(TokenRun(token_ids[decoded:], decoded)))).cpu()
    rule = Rule(folder, token_ids)
    rule.check_logits(torch.cat((rule.exact[:decoded], logits)), decoded)


def mtp_drafts(kernel, requests, expected, depth):
    """Decode together in launches whose MTP head drafts, and check that nothing changes.

    Return each draft with the tokens that it follows, and how many drafted tokens were accepted.
    """
    entries, made, accepted = batches.prefilled(kernel, requests, seed=3), [], 0
    tokens, replies = [array("i", request[0]) for request in requests], [[] for _ in requests]
    while going := [at for at, reply in enumerate(replies) if len(reply) < len(expected[at][0])]:
        rest = [batches.after(entries[at], [output.token for output in replies[at]]) for at in going]
        rows = [min(depth, entry.sampler.max_tokens - 1) for entry in rest]
        lookups = [Lookup(np.array(tokens[at]), [NEVER] * count, depth) for at, count in zip(going, rows, strict=True)]
        steps = kernel.verify(rest, [Draft([0] * count) for count in rows], 1000, lookups)
        for number, (outputs, checked, _) in enumerate(steps):
            made += [(tokens[going[at]].tolist(), it.tokens) for at, it in checked.items() if number and it.tokens]
            accepted += len(outputs) - len(checked)
            for output in outputs:
                tokens[going[output.entry]].append(output.token)
                replies[going[output.entry]].append(output)
    assert drafts.results(kernel, entries, replies) == expected
    return made, accepted


def check_greedy_drafts(folder, made):
    """Check that each drafted token is the oracle's choice, or so near it that bfloat16 could prefer it."""
    exact, rough = Oracle(folder, torch.float32), Oracle(folder, torch.bfloat16)
    for tokens, draft in made:
        logits, other = (it.logits(tokens, draft[:-1])[-len(draft) :] for it in (exact, rough))
        shortfall = logits.max(1).values - logits[range(len(draft)), draft]
        assert (shortfall <= 2 * (other - logits).abs().max(1).values).all(), (len(tokens), draft)


def hot(request, temperature=20.0):
    """Return a request whose tokens depend mostly on the noise, so that a random head's drafts are often right."""
    prompt, sampler = request
    return prompt, replace(sampler, temperature=temperature)
