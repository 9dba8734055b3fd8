"""What the prefix cache keeps for many conversations, over a fake backend."""

import gc
import random
import tracemalloc
import weakref
from itertools import takewhile
from operator import eq

import pytest

from kogtune.engine.kvcache import eviction
from kogtune.engine.kvcache.manager import Allocation, KVCacheManager
from kogtune.engine.kvcache.prefix_cache import TokenChain
from kogtune.kernels.paging import PAGE_SIZE
from tests.support.schedulers import text


def test_a_hit_is_the_longest_prefix_shared_with_any_earlier_request_of_the_same_key(harness_with):
    harness, chance, known = harness_with(pool_pages=1000), random.Random(0), {None: [[]], "None": [[]], "": [[]]}
    for _ in range(120):
        key, earlier = chance.choice(list(known)), chance.choice(chance.choice(list(known.values())))
        prompt = earlier[: chance.randint(0, 300)] + chance.choices([0, 1], k=chance.choice([1, 3, 70]))
        expected = max(sum(takewhile(bool, map(eq, prompt[:-1], other))) for other in known[key])
        harness.finish(job := harness.submit(prompt, 3, key))
        assert job.run.result().cached_tokens == expected
        known[key].append(prompt + job.tokens[:-1])


@pytest.mark.parametrize("windows", [(0,), (0, 100)], ids=["full", "sliding"])
@pytest.mark.parametrize("has_keys", [False, True], ids=["one key", "a key each"])
def test_eight_agents_taking_turns_find_their_whole_history_cached(harness_with, windows, has_keys):
    harness = harness_with(max_batch=8, max_context=512, windows=windows)
    harness.finish(*harness.submit_all([harness.job(text(500, seed)) for seed in range(100, 108)]))  # fill the pool
    histories = [text(100) + text(20, agent) for agent in range(8)]
    for turn in range(4):
        for agent, history in enumerate(histories):
            prompt = history + text(30, turn)
            harness.finish(job := harness.submit(prompt, 20, str(agent) if has_keys else None))
            assert not turn or job.run.result().cached_tokens == len(history) - 1
            histories[agent] = prompt + job.tokens


def test_the_least_recently_used_conversation_is_evicted_first_and_from_its_end(harness_with):
    harness = harness_with(pool_pages=1 + 7)
    for seed in (0, 1, 0, 2):
        harness.cached_tokens(text(3 * PAGE_SIZE, seed), 1)
    cache = harness.scheduler._runner.policy.kv.cache
    assert [cache.match(TokenChain(text(192, seed), None), 192, 192).length for seed in range(3)] == [192, 64, 192]


def test_one_keys_flood_leaves_anothers_pages(harness_with):
    harness = harness_with(max_batch=2, pool_pages=1 + 30)
    harness.cached_tokens(text(500), key="quiet")
    harness.finish(*harness.submit_all([harness.job(text(200, seed), key="loud") for seed in range(40)]))
    assert harness.cached_tokens(text(500), key="quiet") == 499


@pytest.mark.parametrize("limit", [("KEY_LIFETIME_S", 0), ("MAX_LIVE_KEYS", 3)], ids=["too old", "too many"])
def test_keys_that_are_no_longer_used_make_way_for_a_larger_one(harness_with, monkeypatch, limit):
    monkeypatch.setattr(eviction, *limit)
    harness = harness_with(pool_pages=1 + 20)
    for key in range(12):
        harness.cached_tokens([1], key=str(key))
    for seed in range(2):
        harness.cached_tokens(text(500, seed), key="live")
    assert harness.cached_tokens(text(500), key="live") == 499


def test_a_sliding_window_holds_only_its_own_pages_and_needs_no_others_for_a_hit(harness_with):
    harness, used = harness_with(windows=(100,), chunk=128, pool_pages=1 + 33), []
    harness.backend.before_work = lambda kind: used.append(harness.scheduler.stats().used_pages)
    harness.finish(job := harness.submit(text(2000), 20))
    assert max(used) == 4
    for seed in range(1, 9):  # these evict the pages that had left its window
        harness.cached_tokens(text(150, seed) + text(40))
    assert harness.cached_tokens(text(2000) + job.tokens) == 2019
    assert harness.cached_tokens(text(1000)) == 0


def test_a_turn_that_drops_the_last_reply_still_hits_under_a_sliding_window_in_a_full_pool(harness_with):
    harness = harness_with(windows=(200,), max_context=1024)
    for seed in range(1, 7):  # these fill the pool
        harness.cached_tokens(text(150, seed))
    harness.cached_tokens(text(400), 300)
    for seed in range(7, 9):
        harness.cached_tokens(text(150, seed))
    assert harness.cached_tokens(text(400)[:-3] + [100] * 20) == 397


def test_cached_pages_do_not_keep_their_requests_key(harness_with):
    class Key(str):
        pass

    harness, key = harness_with(), Key("a client may send megabytes")
    harness.cached_tokens(text(100), key=key)
    assert harness.cached_tokens(text(100), key=str(key)) == 99
    harness.backend.wipe(), harness.backend.keys.clear()
    key = weakref.ref(key)
    gc.collect()
    assert key() is None


def test_a_chain_of_131072_tokens_is_cached_found_and_dropped():
    kv, tokens = KVCacheManager(1 + 2 * 2049, (0, 4096), 512), text(131072)
    allocation = Allocation(TokenChain(tokens, None))
    for end in range(512, len(tokens) + 1, 512):
        kv.grow(allocation, end)
        kv.advance(allocation, end)
    assert kv.used_pages == 2048 + 64
    kv.free(allocation)
    assert kv.cache.match(TokenChain(tokens, None), 131071, 131071).length == 131071
    kv.cache.clear()
    assert kv.pool.free_pages == 2 * 2049


def test_memory_is_flat_over_many_requests_and_keys(harness_with):
    harness = harness_with(max_batch=8, pool_pages=1 + 16)

    def traced_bytes_after(seeds):
        harness.finish(*harness.submit_all([harness.job(text(4, seed), 2, str(seed)) for seed in seeds]))
        for record in (harness.backend.calls, harness.backend.keys, harness.reporter.recorded):
            record.clear()
        gc.collect()
        snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*/tests/*")])
        return sum(trace.size for trace in snapshot.traces)

    tracemalloc.start()
    try:
        sizes = [traced_bytes_after(range(start, start + 150)) for start in range(0, 600, 150)]
    finally:
        tracemalloc.stop()
    assert sizes[-1] - sizes[1] < 300 * 32  # less than any object for each request
