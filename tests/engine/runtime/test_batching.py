"""Continuous batching over a fake backend. Events happen in its hooks, on the scheduler's thread, so runs repeat."""

import random
from concurrent import futures

import pytest

from kogtune.engine.runtime.policy import EVICTING_HORIZON, MAX_HORIZON
from kogtune.kernels.paging import CacheLayout
from tests.support.markers import slow_case
from tests.support.schedulers import TIMEOUT_S, TURN_END, Harness, Injected, fail_once, history_of, reply_alone, text

CONTEXT = 400


class Traffic:
    """Random arrivals, aborts, failures, logits and new tunings, on a random small engine."""

    def __init__(self, seed, has_drafts, has_state):
        self.chance = chance = random.Random(seed)
        windows = chance.choice([(0,), (0,), (70,), (0, 20), (0, 64, 130)])
        layout, spare_pages = CacheLayout(windows), chance.choice([0, 0, 3, 4 * len(windows)])
        max_batch, chunk = chance.choice([1, 3, 8, 8]), chance.choice([48, 64, 150])
        pool_pages = 1 + sum(layout.least_pages(CONTEXT, chunk)) + layout.tables + spare_pages
        accuracy = chance.choice([0, 0.5, 0.9, 1]) if has_drafts else None
        state_slots = max_batch + chance.choice([3, 3, 20]) if has_state else 0
        self.harness = Harness(max_batch, CONTEXT, windows, chunk, pool_pages, accuracy, state_slots)
        self.harness.backend.steps_after_pause = chance.randrange(3)
        self.harness.backend.before_work = self.before_work
        self.failure_rate = chance.choice([0, 0, 0.01])
        self.jobs, self.logits, self.aborted, self.to_come = [], [], set(), 14

    def new_job(self):
        chance, self.to_come = self.chance, self.to_come - 1
        earlier = chance.choice(self.jobs) if self.jobs and chance.random() < 0.7 else None
        history = earlier.request.prompt + earlier.tokens if earlier else []
        prompt = history[: chance.choice([len(history), chance.randint(0, len(history)), 64, 128])]
        prompt = (prompt + text(chance.choice([0, 1, 5, 64, 200]), chance.randrange(3)))[: CONTEXT - 1] or [1]
        count = min(chance.choice([1, 5, 70, 250]), CONTEXT - len(prompt))
        self.jobs.append(self.harness.job(prompt, count, chance.choice([None, None, "a"]), end_tokens=[0]))
        return self.jobs[-1]

    def before_work(self, kind):
        chance, scheduler = self.chance, self.harness.scheduler
        if kind not in ("copy", "logits") and (kind != "step" or chance.random() < 0.1):  # those hold scratch pages
            self.harness.check_pages()
        if self.to_come > 0 and chance.random() < 0.05:
            self.harness.submit_all([self.new_job()])
        if chance.random() < 0.005:
            self.aborted.add((request := chance.choice(self.jobs).request).sampler.seed)
            scheduler.abort(request)
        if chance.random() < 0.002:
            self.logits.append((ids := text(chance.randint(1, CONTEXT)), scheduler.logits(ids)))
        if chance.random() < 0.001:
            scheduler.update_tunings(chance.choice(["tuned", "nearest"]))
        if chance.random() < self.failure_rate * (0.3 if kind == "step" else 3):
            raise Injected

    def run(self):
        while self.to_come > 0:
            self.harness.submit_all([self.new_job() for _ in range(self.chance.randint(1, 6))])
            while not self.harness.scheduler._runner.is_idle or self.harness.scheduler._queue._futures:
                pending = list(self.harness.scheduler._queue._futures.values())
                assert not futures.wait(pending, TIMEOUT_S).not_done
        self.harness.scheduler.close()


@pytest.mark.parametrize("has_state", [False, True], ids=["pages", "state"])
@pytest.mark.parametrize("has_drafts", [False, True], ids=["plain", "drafts"])
@pytest.mark.parametrize("seeds", [range(70), slow_case(range(70, 600))], ids=["quick", "long"])
def test_random_traffic_never_leaks_or_mixes_up_a_page_and_each_reply_is_the_one_alone(seeds, has_drafts, has_state):
    preemptions = replays = hits = failures = 0
    for seed in seeds:
        (traffic := Traffic(seed, has_drafts, has_state)).run()
        harness = traffic.harness
        for job in traffic.jobs:
            was_aborted, sampler = job.request.sampler.seed in traffic.aborted, job.request.sampler
            alone = reply_alone(job.request.prompt, sampler.max_tokens, sampler.end_tokens)
            assert job.tokens == alone[: len(job.tokens)], seed
            if job.run.cancelled():
                assert (was_aborted, job.tokens) == (True, []), seed
            elif isinstance(job.run.exception(0), Injected):
                failures += 1
            else:
                hits += job.run.result().cached_tokens > 0
                assert was_aborted or job.tokens == alone, seed
                harness.check_bits(job)
        for ids, pending in traffic.logits:
            assert isinstance(pending.exception(0), Injected) or pending.result() == history_of(ids), seed
        harness.check_pages()
        stats = harness.scheduler.stats()
        assert (stats.running, stats.waiting, stats.used_pages, harness.reporter.is_busy) == (0, 0, 0, False), seed
        preemptions, replays = preemptions + stats.preemptions, replays + len(harness.backend.calls_of("replay"))
    assert min(preemptions, replays, hits, failures) > 10


@pytest.fixture
def harness(harness_with):
    return harness_with(max_batch=8)


def test_eight_short_prompts_share_one_launch_even_if_they_arrive_during_prefill(harness):
    jobs = [harness.job(text(65, seed), 100) for seed in range(8)]
    later = jobs[1:]
    harness.backend.before_work = lambda kind: later and harness.submit_all([later.pop(0)])
    harness.finish(*harness.submit_all(jobs[:1]), *jobs[1:])
    assert harness.backend.calls_of("run") == [[list(range(8)), 100]]
    assert harness.reporter.recorded == [(65, 100)] * 8


def test_choices_of_one_prompt_wait_for_its_snapshot(harness_with):
    harness, prompt = harness_with(max_batch=8, state_slots=11), [*[1] * 100, TURN_END, *[2] * 50, TURN_END, 3, 3]
    harness.finish(*(jobs := harness.submit_all([harness.job(prompt) for _ in range(4)])))
    assert [job.run.result().cached_tokens for job in jobs] == [0, 152, 152, 152]


def test_a_state_that_ran_past_an_abort_is_not_kept(harness_with):
    harness = harness_with(accuracy=1, state_slots=4)
    harness.submit([9, 9], 50, abort_after=4).run.result(TIMEOUT_S)
    assert harness.cached_tokens([9, 9, *reply_alone([9, 9], 20)]) == 1


def test_requests_get_rows_before_drafts_do(harness_with):
    harness = harness_with(max_batch=8, accuracy=1)
    later = [harness.job([seed], 30) for seed in range(7)]
    first = harness.job([9], 200, on_token=lambda made: made == 40 and harness.submit_all(later))
    harness.finish(*harness.submit_all([first]), *later)
    lengths = [drafts for [drafts] in harness.backend.calls_of("verify")]
    assert [7] in lengths[: lengths.index([0] * 8)]
    assert (lengths.count([0] * 8), lengths[-2]) == (30, [7])


def test_a_request_that_a_token_aborts_gets_no_later_token_of_that_step(harness_with):
    harness = harness_with(accuracy=1)
    (job := harness.submit([9], 50, abort_after=4)).run.result(TIMEOUT_S)
    assert job.tokens == reply_alone([9], 4)
    assert harness.cached_tokens([9, *reply_alone([9], 20)]) == 4


def test_a_drafter_that_is_always_wrong_is_seldom_asked_and_no_reply_stops_trying(harness_with):
    harness = harness_with(accuracy=0)
    harness.finish(harness.submit([1], 1500))
    lengths = [length for [[length]] in harness.backend.calls_of("verify")]
    assert lengths[1] > 3
    assert 0 < sum(lengths[-500:]) < 500


def test_a_long_reply_takes_a_launch_for_each_horizon_and_reports_one_of_them(harness):
    harness.finish(*harness.submit_all([harness.job([1], 2 * MAX_HORIZON + 5), harness.job([2], MAX_HORIZON + 1)]))
    assert harness.backend.calls_of("run") == [[[0, 1], MAX_HORIZON], [[0, 1], MAX_HORIZON], [[0], 5]]
    assert harness.reporter.recorded == [(1, MAX_HORIZON)] * 2


def test_a_pool_full_of_cached_pages_shortens_the_horizon_and_keeps_them(harness_with):
    harness = harness_with(pool_pages=1 + 10)
    harness.cached_tokens(text(640), 1)
    harness.finish(harness.submit([1], 1000, end_tokens=reply_alone([1], 2)[1:]))
    assert harness.cached_tokens(text(640), 1) == 640 - EVICTING_HORIZON


def test_a_request_joins_after_the_step_and_ends_without_ending_the_launch(harness):
    joining, done_at = harness.job([2], 5), []

    def on_token(made):
        if made == 10:
            harness.submit_all([joining])
            assert harness.backend.is_paused
            joining.run.add_done_callback(lambda _: done_at.append((len(first.tokens), harness.scheduler.stats())))

    harness.finish(*harness.submit_all([first := harness.job([1], 100, on_token=on_token)]), joining)
    assert harness.backend.calls_of("run") == [[[1], 10], [[1, 0], 90]]
    [(made, stats)] = done_at
    assert (made, stats.running, stats.used_pages, stats.cached_pages) == (15, 1, 2, 1)


@pytest.mark.parametrize("limit", [{"max_batch": 2}, {"max_batch": 8, "pool_pages": 1 + 8}], ids=["rows", "pages"])
def test_an_arrival_that_must_wait_pauses_the_launch_only_once_there_is_room(harness_with, limit):
    harness = harness_with(**limit)
    waiting = harness.job(text(200, 3), 5)
    first = harness.job(text(200), 20, on_token=lambda made: made == 3 and harness.submit_all([waiting]))
    harness.finish(*harness.submit_all([first, harness.job([2], 50)]), waiting)
    assert harness.backend.calls_of("run") == [[[1, 2], 20], [[2, 0], 30]]
    assert waiting.run.result().queue_ms > 0


def test_an_abort_takes_its_row_out_and_spares_the_others(harness):
    harness.backend.steps_after_pause = 2
    leaving, staying = harness.submit_all([harness.job([1], 50, abort_after=5), harness.job([2], 50)])
    harness.finish(staying)
    assert (leaving.tokens, harness.backend.calls_of("run")) == (reply_alone([1], 5), [[[0, 1], 7], [[1], 43]])


def test_a_long_prompt_is_prefilled_between_steps_and_holds_up_no_short_one(harness):
    long, short = harness.job(text(2000)), harness.job(text(30, 1), 2)
    arrivals = {1: [long], 2: [short]}
    stream = harness.job([1], 20, on_token=lambda made: harness.submit_all(arrivals.get(made, [])))
    harness.finish(*harness.submit_all([stream]), long, short)
    assert list(map(tuple, harness.backend.calls)) == [
        ("run", [2], 1),
        ("prefill", 0, 512),
        ("run", [2], 1),
        ("prefill", 0, 29),
        ("run", [2, 1], 1),
        ("prefill", 512, 1024),
        ("run", [2, 1], 1),
        ("prefill", 1024, 1536),
        ("run", [2], 1),
        ("prefill", 1536, 1999),
        ("run", [2, 0], 15),
    ]


def test_a_stream_of_short_prompts_or_logits_starves_no_long_prompt(harness):
    def before_work(kind):
        if kind == "prefill" and not long.tokens:
            assert len(harness.backend.calls_of("prefill")) <= 8
            harness.scheduler.logits([1])
            harness.submit(text(400, len(harness.backend.calls)), 1)

    harness.backend.before_work = before_work
    harness.finish(*harness.submit_all([long := harness.job(text(2000))]))


def test_agents_that_start_together_prefill_their_system_prompt_once(harness):
    jobs = harness.submit_all([harness.job(text(1500) + [100 + agent] * 10) for agent in range(8)])
    harness.finish(*jobs)
    assert [job.run.result().cached_tokens for job in jobs] == [0] + [1500] * 7


def test_a_failed_launch_fails_only_its_own_requests(harness_with):
    harness = harness_with(max_batch=3)
    fail_once(harness.backend, "step", after=1)
    prompts = [1], [2], text(2000), [3]
    *launched, prefilling, waiting = harness.submit_all([harness.job(prompt) for prompt in prompts])
    harness.finish(prefilling, waiting)
    assert [type(job.run.exception(0)) for job in launched] == [Injected] * 2


def test_a_failed_prefill_fails_only_its_own_request_and_caches_only_the_chunks_before(harness):
    fail_once(harness.backend, "prefill", after=1)
    running, failing = harness.submit_all([harness.job([1], 50), harness.job(text(1000))])
    harness.finish(running)
    assert (type(failing.run.exception(0)), harness.cached_tokens(text(1000))) == (Injected, 512)


def test_a_failed_replay_fails_only_its_own_request_and_empties_the_cache(harness_with):
    harness = harness_with(max_batch=2, pool_pages=1 + 8)
    fail_once(harness.backend, "replay")
    older, younger = harness.submit_all([harness.job(text(100, seed), 400) for seed in range(2)])
    harness.finish(older)
    assert (type(younger.run.exception(TIMEOUT_S)), harness.scheduler.stats().cached_pages) == (Injected, 0)


def test_a_full_pool_preempts_the_youngest_and_replays_what_it_had_decoded(harness_with):
    harness, order = harness_with(max_batch=2, pool_pages=1 + 8, chunk=48), []
    jobs = harness.submit_all([harness.job(text(100, seed), 400) for seed in range(2)])
    for job in jobs:
        job.run.add_done_callback(order.append)
    harness.finish(*jobs)
    assert (harness.scheduler.stats().preemptions, order[0]) == (1, jobs[0].run)
    assert harness.backend.calls_of("prefill")[-3:] == [(0, 48), (48, 96), (96, 99)]
    assert harness.backend.calls_of("replay")[0][0] == 99


def test_a_preempted_prompt_resumes_at_the_edge_of_a_chunk(harness_with):
    harness = harness_with(max_batch=2, pool_pages=1 + 8, chunk=150)
    harness.finish(*harness.submit_all([harness.job([1], 300), harness.job(text(250), 200)]))
    assert harness.backend.calls_of("prefill") == [(0, 150), (150, 249), (150, 249)]  # though 192 were still cached


def test_a_preempted_request_does_not_take_its_reply_from_anothers_prefill(harness):
    longer = harness.job(text(70) + reply_alone(text(70), 60), 50)
    shorter = harness.job(text(70), 50, on_token=lambda made: made == 9 and harness.scheduler.update_tunings("nearest"))
    harness.finish(*harness.submit_all([longer, shorter]))
    assert harness.backend.calls_of("replay") == [(129, 138), (69, 78)]


@pytest.mark.parametrize(("tunings", "preemptions"), [("tuned", 0), ("nearest", 2)], ids=["same cache", "new cache"])
def test_new_tunings_apply_between_launches(harness, tunings, preemptions):
    first = harness.job(text(70), 50, on_token=lambda made: made == 5 and harness.scheduler.update_tunings(tunings))
    harness.finish(*harness.submit_all([first, harness.job([2], 50)]))
    assert (first.run.result().config_source, harness.scheduler.stats().preemptions) == (tunings, preemptions)


@pytest.mark.parametrize(("length", "made_before"), [(64, 5), (500, 50)], ids=["room", "no room"])
def test_logits_run_beside_requests_or_wait_for_pages_ahead_of_later_ones(harness_with, length, made_before):
    harness, seen = harness_with(max_batch=8, pool_pages=1 + 8), []
    later = harness.job([2])

    def on_token(made):
        if made == 5:
            pending = harness.scheduler.logits(text(length))
            pending.add_done_callback(lambda it: seen.append((it.result(), len(first.tokens), len(later.tokens))))
            harness.submit_all([later])

    harness.finish(*harness.submit_all([first := harness.job([1], 50, on_token=on_token)]))
    harness.finish(later)
    assert seen == [(history_of(text(length)), made_before, 0)]
