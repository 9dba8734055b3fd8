"""The scheduler, over a fake backend. Each test steps that backend, so none depends on timing."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune import KogtuneError
from kogtune.engine.reference import transformer
from kogtune.engine.runtime.request import Request
from kogtune.engine.runtime.scheduler import Scheduler
from kogtune.engine.sampling.sampler import Sampler
from kogtune.engine.tuning.selection import Choice

TIMEOUT_S = 60
FAILS = 13  # a launch whose prompt ends in this token raises


def next_token(context):
    """Return a token that depends on every cached token and its position, so that a wrong cache changes the reply."""
    return hash(tuple(context)) % 3


def reply_alone(prompt, count):
    context = list(prompt)
    for _ in range(count):
        context.append(next_token(context))
    return context[len(prompt) :]


class FakeBackend:
    """A backend whose KV cache holds the tokens themselves. As in a real one, a write invalidates later positions."""

    def __init__(self):
        self.cache, self.cache_epoch, self.prefilled, self.launches, self.is_launched = [], 0, 0, [], False
        self.before_work = lambda: None
        self.abandoned = threading.Event()

    def prefill(self, token_ids, start):
        self.before_work()
        assert start <= len(self.cache)
        self.cache[start:] = token_ids
        self.prefilled += len(token_ids)

    def decode(self, prompt, sampler, cached):
        assert (cached, self.is_launched) == (len(prompt) - 1, False)
        self.launches.append(prompt)
        self.is_launched, token = True, prompt[-1]
        try:
            del self.cache[cached:]
            if token == FAILS:
                self.cache = [None] * len(self.cache)
                raise RuntimeError("an illegal memory access")
            for _ in range(sampler.max_tokens):
                self.cache.append(token)
                yield (token := next_token(self.cache))
        finally:
            self.is_launched = False

    def logits(self, token_ids):
        self.cache = list(token_ids)
        self.before_work()
        if self.is_abandoned:
            raise KogtuneError("the work was abandoned")
        return len(token_ids)

    def warm_up(self):
        self.cache = []

    def abandon(self):
        self.is_abandoned = True
        self.abandoned.set()


class FakeConfig:
    source = "default"

    def apply(self, context):
        return Choice(None, self.source, "")

    def would_change(self, tunings):
        return True

    def update(self, tunings):
        self.source = tunings


class FakeReporter:
    def __init__(self):
        self.is_busy, self.recorded = False, []

    @contextmanager
    def busy(self):
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy = False

    def record(self, choice, context, prompt_tokens, times):
        self.recorded.append((prompt_tokens, len(times.arrivals)))


class Harness:
    """A scheduler and its fakes."""

    def __init__(self):
        self.backend, self.reporter = FakeBackend(), FakeReporter()
        self.scheduler = Scheduler(self.backend, FakeConfig(), self.reporter)

    def submit(self, prompt, count=3, key=None, abort_after=None, on_token=lambda: None):
        job = SimpleNamespace(request=Request(prompt, Sampler(count), False, len(prompt) + count, key), tokens=[])

        def receive(token):
            assert self.reporter.is_busy
            job.tokens.append(token.id)
            on_token()
            if len(job.tokens) == abort_after:
                self.scheduler.abort(job.request, wait=True)  # on its own thread, it must not wait

        job.run = self.scheduler.submit(job.request, receive)
        return job

    def cached_tokens(self, prompt, **options):
        return self.submit(prompt, **options).run.result(TIMEOUT_S).cached_tokens

    @contextmanager
    def held(self, release=None):
        """Keep a request running, at its first token, until the block ends."""
        started, release = threading.Event(), release or threading.Event()
        job = self.submit([9], 50, on_token=lambda: (started.set(), release.wait(TIMEOUT_S)))
        assert started.wait(TIMEOUT_S)
        try:
            yield job
        finally:
            release.set()


@pytest.fixture
def harness():
    harness = Harness()
    yield harness
    harness.scheduler.close()


PLANS = st.fixed_dictionaries(
    {
        "prompt": st.lists(st.sampled_from([0, 1, 1, 1, 1, 2, FAILS]), min_size=1, max_size=6),
        "count": st.integers(1, 5),
        "key": st.sampled_from([None, None, "other"]),
        "abort_after": st.none() | st.integers(1, 5),
    }
)


@given(st.lists(st.tuples(PLANS, st.booleans()), max_size=10))
def test_aborts_and_failures_change_neither_the_order_nor_the_replies_of_other_requests(plans):
    harness = Harness()
    with harness.held():
        jobs = [(harness.submit(**plan), plan, leaves) for plan, leaves in plans]
        for job, _, leaves in jobs:
            if leaves:
                harness.scheduler.abort(job.request, wait=True)
            assert job.run.cancelled() == leaves
    harness.submit([8]).run.result(TIMEOUT_S)
    for job, plan, leaves in jobs:
        fails = not leaves and plan["prompt"][-1] == FAILS
        expected = [] if leaves or fails else reply_alone(plan["prompt"], plan["count"])[: plan["abort_after"]]
        assert job.tokens == expected
        assert leaves or isinstance(job.run.exception(0), RuntimeError if fails else type(None))
    assert harness.backend.launches[1:-1] == [plan["prompt"] for _, plan, leaves in jobs if not leaves]
    assert (harness.backend.is_launched, harness.reporter.is_busy) == (False, False)
    harness.scheduler.close()


@given(st.lists(st.tuples(st.integers(0, 40), st.lists(st.integers(0, 2), min_size=1, max_size=6), st.integers(1, 5))))
def test_a_conversation_reuses_only_what_is_in_the_cache_and_prefills_nothing_twice(turns):
    harness, history = Harness(), []
    for kept, new, read in turns:
        prompt, before = history[:kept] + new, harness.backend.prefilled
        job = harness.submit(prompt, 5, abort_after=read)
        cached = job.run.result(TIMEOUT_S).cached_tokens
        assert job.tokens == reply_alone(prompt, read)
        assert len(prompt) - 1 - cached == harness.backend.prefilled - before <= len(new)
        history = prompt + job.tokens
    harness.scheduler.close()


def test_a_reply_is_one_launch_and_is_reported(harness):
    harness.submit([1, 2], 40).run.result(TIMEOUT_S)
    assert (harness.backend.launches, harness.reporter.recorded) == ([[1, 2]], [(2, 40)])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda harness: harness.scheduler.logits([7, 7, 7]).result(TIMEOUT_S),
        lambda harness: harness.scheduler.warm_up().result(TIMEOUT_S),
        lambda harness: harness.submit([1, 2, 3, FAILS]).run.exception(TIMEOUT_S),
        lambda harness: harness.cached_tokens([1, 2, 3, 4], key="other"),
        lambda harness: setattr(harness.backend, "cache_epoch", 1),
    ],
    ids=["logits", "warm-up", "failure", "another key", "a new cache"],
)
def test_nothing_is_reused_after_the_cache_is_invalidated(harness, spoil):
    assert [harness.cached_tokens([1, 2, 3, 4]) for _ in range(2)] == [0, 3]
    spoil(harness)
    assert harness.cached_tokens([1, 2, 3, 4]) == 0


def test_an_aborted_prefill_ends_after_its_chunk_and_keeps_it(harness, monkeypatch):
    monkeypatch.setattr(transformer, "PREFILL_CHUNK", 8)
    with harness.held():
        job = harness.submit(prompt := [5] * 40)
        harness.backend.before_work = lambda: harness.scheduler.abort(job.request)
    job.run.result(TIMEOUT_S)
    assert (job.tokens, harness.cached_tokens(prompt)) == ([], 8)


def test_abort_can_wait_until_the_launch_has_ended(harness):
    arrived = threading.Event()
    job = harness.submit([1], 10**9, on_token=arrived.set)
    assert arrived.wait(TIMEOUT_S)
    harness.scheduler.abort(job.request, wait=True)
    assert (job.run.done(), harness.backend.is_launched, harness.reporter.is_busy) == (True, False, False)


def test_aborting_a_finished_request_leaves_the_running_one_alone(harness):
    (finished := harness.submit([1])).run.result(TIMEOUT_S)
    with harness.held() as running:
        harness.scheduler.abort(finished.request, wait=True)
    running.run.result(TIMEOUT_S)
    assert len(running.tokens) == 50


def test_aborting_logits_abandons_the_backend_for_that_job_only(harness):
    with harness.held():
        pending = harness.scheduler.logits([1, 2])
        harness.backend.before_work = lambda: harness.scheduler.abort(pending)
    assert "abandoned" in str(pending.exception(TIMEOUT_S))
    assert harness.scheduler.logits([1, 2, 3]).result(TIMEOUT_S) == 3


def test_a_callback_that_raises_fails_only_its_own_request(harness):
    broken, sound = harness.submit([1], on_token=lambda: 1 / 0), harness.submit([1])
    sound.run.result(TIMEOUT_S)
    assert (type(broken.run.exception(0)), sound.tokens) == (ZeroDivisionError, reply_alone([1], 3))


def test_new_tunings_wait_for_the_running_request_but_not_for_the_queue(harness):
    with harness.held() as running:
        queued = harness.submit([1])
        harness.scheduler.update_tunings("tuned")
    assert [job.run.result(TIMEOUT_S).config_source for job in (running, queued)] == ["default", "tuned"]


def test_close_stops_the_running_request_cancels_the_queue_and_ends_the_thread(harness):
    threads = set(threading.enumerate())
    with harness.held(release=harness.backend.abandoned) as running:
        queued = harness.submit([1])
        harness.scheduler.close()
    assert (len(running.tokens), queued.run.cancelled()) == (1, True)
    assert set(threading.enumerate()) <= threads
    with pytest.raises(KogtuneError, match="shut down"):
        harness.submit([1])
