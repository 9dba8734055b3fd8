"""Runs batches on a backend directly, in shuffled pages of a pool that is full of NaNs."""

import math
import random
from dataclasses import replace

from kogtune.engine.backends.batch import BatchEntry
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.sampling.processor import LogitsProcessor
from kogtune.kernels.paging import PAGE_SIZE, pages_for


def prefilled(kernel, requests, seed=0):
    """Prefill each `(prompt, sampler)` or `(prompt, sampler, grammar)`, and return their batch entries."""
    for rank in kernel._model.ranks:
        rank.cache.keys.fill_(math.nan)
        rank.cache.values.fill_(math.nan)
        for pool in rank.cache.states or ():
            pool.fill_(math.nan if pool.is_floating_point() else -5)
    free = random.Random(seed).sample(range(1, kernel.placement.pool_pages), kernel.placement.pool_pages - 1)
    entries = []
    for prompt, sampler, *grammar in requests:
        count = pages_for(len(prompt) - 1 + sampler.max_tokens)
        pages = [[free.pop() for _ in range(count)] for _ in range(kernel.placement.cache_layout.tables)]
        state = (len(entries) + seed) % max(kernel.placement.state_slots, 1)
        kernel.prefill(TokenRun(prompt[:-1], 0, pages, state, prompt[-1]))
        processor = LogitsProcessor.if_needed(sampler, prompt, kernel.placement.spec.dims.vocab, *grammar)
        entries.append(BatchEntry(pages, len(prompt) - 1, prompt[-1], sampler, processor, state=state))
    return entries


def outputs_of(kernel, entries):
    """Return each entry's `StepOutput`s."""
    replies = [[] for _ in entries]
    for outputs in kernel.run(entries):
        for output in outputs:
            replies[output.entry].append(output)
    return replies


def run(kernel, entries):
    """Return each entry's tokens."""
    return [[output.token for output in reply] for reply in outputs_of(kernel, entries)]


def after(entry, tokens):
    """Return the entry that continues one which has made these tokens."""
    sampler = replace(entry.sampler, max_tokens=entry.sampler.max_tokens - len(tokens))
    return replace(entry, position=entry.position + len(tokens), token=[entry.token, *tokens][-1], sampler=sampler)


def written(kernel, entry, count):
    """Return the keys and values that an entry's first `count` steps wrote, in every layer."""
    positions = range(entry.position, entry.position + count)
    return [it.tolist() for rank in kernel._model.ranks for it in cached_layers(rank, entry.pages, positions)]


def cached_layers(rank, pages, positions):
    """Yield each layer's keys and then its values, as `[planes, positions, width]`. Some planes may be unused."""
    dims = rank.weights.sharding.lane
    for layer, (table, index) in zip(dims.attention_layers, rank.cache.layout.places, strict=True):
        attention, slots = (
            dims.attention_of(layer),
            [pages[table][at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in positions],
        )
        planes = rank.weights.sharding.local_lanes * attention.kv_heads * attention.head_planes
        yield from (pool[index, :planes][:, slots] for pool in (rank.cache.keys, rank.cache.values))
