"""Builds models whose KV pools are full of NaN, and scatters sequences over their pages."""

import random

import torch

from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.reference.accuracy import relative_error
from kogtune.engine.reference.attention import oldest_visible
from kogtune.kernels.paging import NULL_PAGE, PAGE_SIZE, pages_for
from tests.support.batches import cached_layers


def load(folder, device="cpu", **options):
    """Return a torch backend and its model."""
    backend, _ = resolve(Options(folder, device, "torch", speculate="auto", **options)).load()
    fill(backend._model, torch.nan)
    return backend, backend._model


def fill(model, value):
    for rank in model.ranks:
        rank.cache.keys.fill_(value)
        rank.cache.values.fill_(value)
        for pool in rank.cache.states or ():
            pool.fill_(value if pool.is_floating_point() else -5)


def shuffled_pages(cache, positions, sequences=1, seed=0):
    """Return page tables for each of several sequences."""
    free = list(range(1, cache.keys.shape[2] // PAGE_SIZE))
    random.Random(seed).shuffle(free)
    tables = range(cache.layout.tables)
    return [[[free.pop() for _ in range(pages_for(positions))] for _ in tables] for _ in range(sequences)]


def trimmed(cache, pages, position):
    """Return the tables without the pages that no token from `position` on attends to."""
    gone = (oldest_visible(position, window) // PAGE_SIZE for window in cache.layout.table_windows)
    return [[NULL_PAGE] * count + list(table[count:]) for count, table in zip(gone, pages, strict=True)]


def stored(model, pages, positions):
    """Return a sequence's `[every layer's planes, positions, width]` keys and values."""
    return torch.cat(list(cached_layers(model.ranks[0], pages, range(positions))))


def check_paged_prefill(model, prefill, spans, tolerance):
    """Check `prefill(run)` against the model's own, for each `(start, end)` of `spans`.

    It runs twice: on shuffled pages in a pool of NaN, then on the first pages in a pool of numbers.
    """
    cache = model.ranks[0].cache
    ids = torch.randint(model.sharding.whole.vocab, [cache.capacity], generator=torch.Generator().manual_seed(0))
    for start, end in spans:
        results, [shuffled] = [], shuffled_pages(cache, end, seed=start)
        for garbage, pages in ((torch.nan, shuffled), (3.0, cache.first_pages)):
            fill(model, garbage)
            model.prefill(TokenRun(ids[:start].tolist(), 0, pages))
            _spoil_outside_windows(cache, pages, start, garbage)
            before = torch.stack((cache.keys, cache.values))
            prefill(TokenRun(ids[start:end].tolist(), start, trimmed(cache, pages, start)))
            results.append(stored(model, pages, end)[..., start:, :])
            changed = torch.stack((cache.keys, cache.values)).view(torch.uint8) != before.view(torch.uint8)
            written = set(changed.any(-1).flatten(0, 2).any(0).nonzero().flatten().tolist())
            assert written - set(range(PAGE_SIZE)) == {at for table in pages for at in _slots(table, start, end)}
        assert torch.equal(*results), (start, end)
        states = _states(cache, end)
        if cache.states:  # a state can't go back
            model.prefill(TokenRun(ids[:start].tolist(), 0, pages))
        model.prefill(TokenRun(ids[start:end].tolist(), start, pages))
        assert all(relative_error(*pair) < tolerance for pair in zip(states, _states(cache, end), strict=True))
        expected = stored(model, pages, end)[..., start:, :]
        assert (error := relative_error(results[0].float(), expected.float())) < tolerance, (start, end, error)


def _states(cache, end):
    """Return copies of the first slot's matrices, and of its convolution's last input."""
    if cache.states is None:
        return []
    assert (cache.states.positions[0] == end).all()
    inputs = cache.states.inputs[0]
    return [cache.states.matrices[0].clone(), inputs[:, (end - 1) % inputs.shape[1]].clone().float()]


def _spoil_outside_windows(cache, pages, position, garbage):
    for table, window in zip(pages, cache.layout.table_windows, strict=True):
        slots = _slots(table, 0, oldest_visible(position, window))
        cache.keys[:, :, slots] = cache.values[:, :, slots] = garbage


def _slots(table, start, end):
    return [table[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in range(start, end)]
