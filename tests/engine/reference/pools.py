"""Builds models whose KV pools are full of NaN, and scatters sequences over their pages."""

import random

import torch

from kogtune.engine.loader.target import Options, resolve
from kogtune.kernels.paging import NULL_PAGE, PAGE_SIZE, pages_for


def load(folder, device="cpu", **options):
    """Return a torch backend and its model."""
    backend, _ = resolve(Options(folder, device, "torch", **options)).load()
    fill(backend._model, torch.nan)
    return backend, backend._model


def fill(model, value):
    for rank in model.ranks:
        rank.cache.keys.fill_(value)
        rank.cache.values.fill_(value)


def shuffled_pages(cache, positions, sequences=1, seed=0):
    """Return page tables for each of several sequences."""
    free = list(range(1, cache.keys.shape[2] // PAGE_SIZE))
    random.Random(seed).shuffle(free)
    tables = range(cache.layout.tables)
    return [[[free.pop() for _ in range(pages_for(positions))] for _ in tables] for _ in range(sequences)]


def trimmed(cache, pages, position):
    """Return the tables without the pages that no token from `position` on attends to."""
    gone = (max(position + 1 - window, 0) // PAGE_SIZE if window else 0 for window in cache.layout.table_windows)
    return [[NULL_PAGE] * count + list(table[count:]) for count, table in zip(gone, pages, strict=True)]


def stored(cache, pages, positions):
    """Return a sequence's `[2, layers, kv_heads, positions, head_dim]` keys and values."""
    slots = [[table[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in range(positions)] for table in pages]
    layers = (
        [pool[index][:, slots[table]] for table, index in cache.layout.places] for pool in (cache.keys, cache.values)
    )
    return torch.stack([torch.stack(each) for each in layers])
