"""Tests of the torch backend's batches, and of the reference's use of page tables."""

import pytest
import torch

from kogtune.engine.backends.batch import BatchEntry
from kogtune.engine.errors import KogtuneError
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.sampling.sampler import Sampler
from kogtune.kernels.paging import PAGE_SIZE
from tests.engine.reference.pools import fill, load, shuffled_pages, stored, trimmed
from tests.support.checkpoints import random_ids

IDS = random_ids(200, 41)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", ["mini-llama3", "mini-mistral", "mini-qwen2", "mini-gpt-oss", "mini-gemma4-moe"])
def test_the_bits_depend_neither_on_the_pages_nor_on_the_rest_of_the_pool(model, name, dtype):
    backend, reference = load(model(name), dtype=dtype, max_context=200, max_batch=2)
    cache = reference.ranks[0].cache

    def logits(pages):
        reference.prefill(TokenRun(IDS[:140], 0, pages))
        reference.prefill(TokenRun(IDS[140:190], 140, trimmed(cache, pages, 140)))
        steps = (reference.forward(TokenRun([IDS[at]], at, trimmed(cache, pages, at))) for at in range(190, 196))
        return torch.cat([reference.logits(states) for states in steps])

    [pages] = shuffled_pages(cache, 200)
    scattered = logits(pages)
    written = cache.keys.isfinite().sum() + cache.values.isfinite().sum()
    assert written == stored(reference, pages, 196).isfinite().sum() == stored(reference, pages, 196).numel()
    fill(reference, 0)
    assert torch.equal(scattered, logits(backend.own_pages(200)))


@pytest.fixture
def batch(model):
    """Return a backend, and three prefilled sequences of different lengths."""
    backend, reference = load(model("mini-qwen2"), max_context=128, max_batch=3)
    entries = []
    for seed, pages in enumerate(shuffled_pages(reference.ranks[0].cache, 128, 3)):
        *history, token = IDS[seed : (5, 62, 90)[seed]]
        backend.prefill(TokenRun(history, 0, pages))
        entries.append(BatchEntry(pages, len(history), token, Sampler((3, 8, 6)[seed], 1.0, seed)))
    return backend, entries


def replies(backend, entries):
    outputs = [output for step in backend.run(entries) for output in step]
    return [[token for entry, token, *_ in outputs if entry == index] for index in range(len(entries))]


def test_each_sequence_of_a_batch_gets_the_reply_that_it_gets_alone(batch):
    backend, entries = batch
    together = replies(backend, entries)
    assert list(map(len, together)) == [3, 8, 6]
    assert together[1] == list(backend.decode(IDS[1:62], entries[1].sampler))


def test_an_end_token_ends_only_its_own_sequence(batch):
    backend, entries = batch
    whole, second = replies(backend, entries), entries[1]
    entries[1] = BatchEntry(second.pages, second.position, second.token, Sampler(8, 1.0, 1, frozenset(whole[1][:1])))
    assert replies(backend, entries) == [whole[0], whole[1][:1], whole[2]]


def test_a_paused_backend_takes_one_step_and_an_abandoned_one_raises(batch):
    backend, entries = batch
    whole = replies(backend, entries)
    backend.pause()
    assert replies(backend, entries) == [reply[:1] for reply in whole]
    backend.abandon()
    with pytest.raises(KogtuneError, match="abandoned"):
        replies(backend, entries)


def test_a_replay_into_copied_pages_writes_the_bits_that_decoding_wrote(batch):
    backend, [other, entry, _] = batch
    for source, target in zip(entry.pages, other.pages, strict=True):
        backend.copy_page(source[0], target[0])
    [reply] = replies(backend, [entry])
    backend.replay(TokenRun([entry.token, *reply[:-1]], entry.position, other.pages))
    end = entry.position + len(reply)
    assert entry.position < PAGE_SIZE < end
    assert torch.equal(stored(backend._model, other.pages, end), stored(backend._model, entry.pages, end))
