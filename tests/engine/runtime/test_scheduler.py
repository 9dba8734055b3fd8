"""The scheduler's queue and thread, one request at a time. Tests step a fake backend, so none depends on timing."""

import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune import KogtuneError
from kogtune.engine.runtime.policy import Policy
from tests.support.schedulers import TIMEOUT_S, Harness, Injected, fail_once, history_of, reply_alone


@pytest.fixture
def harness(harness_with):
    return harness_with()


PLANS = st.fixed_dictionaries(
    {
        "prompt": st.lists(st.sampled_from([0, 1, 1, 1, 1, 2]), min_size=1, max_size=6),
        "count": st.integers(1, 5),
        "key": st.sampled_from([None, None, "other"]),
        "abort_after": st.none() | st.integers(1, 5),
    }
)


@given(st.lists(st.tuples(PLANS, st.sampled_from(["runs", "runs", "leaves", "fails"])), max_size=10))
def test_aborts_and_failures_change_neither_the_order_nor_the_replies_of_other_requests(plans):
    harness = Harness()

    def before_work(kind):
        if kind == "step" and harness.backend.calls[-1][1][0] in failing:
            raise Injected

    failing = {seed for seed, (_, fate) in enumerate(plans, 1) if fate == "fails"}
    harness.backend.before_work = before_work
    with harness.held():
        jobs = [(harness.submit(**plan), plan, fate) for plan, fate in plans]
        for job, _, fate in jobs:
            if fate == "leaves":
                harness.scheduler.abort(job.request, wait=True)
            assert job.run.cancelled() == (fate == "leaves")
    harness.finish(harness.submit([8]))
    for job, plan, fate in jobs:
        assert job.tokens == reply_alone(plan["prompt"], plan["count"] * (fate == "runs"))[: plan["abort_after"]]
        assert fate == "leaves" or isinstance(job.run.exception(0), Injected if fate == "fails" else type(None))
    launches = [seeds for seeds, _ in harness.backend.calls_of("run")]
    assert launches[1:-1] == [[seed] for seed, (_, fate) in enumerate(plans, 1) if fate != "leaves"]
    assert (harness.backend.is_launched, harness.reporter.is_busy) == (False, False)
    harness.scheduler.close()


@given(st.lists(st.tuples(st.integers(0, 40), st.lists(st.integers(0, 2), min_size=1, max_size=6), st.integers(1, 5))))
def test_a_conversation_reuses_only_what_is_in_the_cache_and_prefills_nothing_twice(turns):
    harness, history = Harness(), []
    for kept, new, read in turns:
        prompt, harness.backend.calls = history[:kept] + new, []
        job = harness.submit(prompt, 5, abort_after=read)
        cached = job.run.result(TIMEOUT_S).cached_tokens
        assert job.tokens == reply_alone(prompt, read)
        prefilled = sum(end - start for start, end in harness.backend.calls_of("prefill"))
        assert len(prompt) - 1 - cached == prefilled <= len(new)
        history = prompt + job.tokens
    harness.scheduler.close()


def test_a_reply_is_one_launch_and_is_reported(harness):
    harness.submit([1, 2], 40).run.result(TIMEOUT_S)
    assert (harness.backend.calls_of("run"), harness.reporter.recorded) == ([[[0], 40]], [(2, 40)])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda harness: harness.scheduler.warm_up().result(TIMEOUT_S),
        lambda harness: (fail_once(harness.backend, "step"), harness.submit([5]).run.exception(TIMEOUT_S)),
        lambda harness: (fail_once(harness.backend, "logits"), harness.scheduler.logits([5]).exception(TIMEOUT_S)),
        lambda harness: setattr(harness.backend, "cache_epoch", 1),
    ],
    ids=["warm-up", "a failed launch", "failed logits", "a new cache"],
)
def test_nothing_is_reused_after_the_cache_is_invalidated(harness, spoil):
    assert [harness.cached_tokens([1, 2, 3, 4]) for _ in range(2)] == [0, 3]
    spoil(harness)
    assert harness.cached_tokens([1, 2, 3, 4]) == 0


def test_an_aborted_prefill_ends_after_its_chunk_and_keeps_it(harness_with):
    harness = harness_with(chunk=8)
    with harness.held():
        job = harness.submit(prompt := [5] * 40)
        harness.backend.before_work = lambda kind: kind == "prefill" and harness.scheduler.abort(job.request)
    job.run.result(TIMEOUT_S)
    assert (job.tokens, harness.cached_tokens(prompt)) == ([], 8)


def test_abort_can_wait_until_the_launch_has_ended(harness_with):
    harness, arrived = harness_with(max_context=10**6), threading.Event()
    job = harness.submit([1], 10**6 - 1, on_token=lambda _: arrived.set())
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
        harness.backend.before_work = lambda kind: kind == "logits" and harness.scheduler.abort(pending)
    assert "abandoned" in str(pending.exception(TIMEOUT_S))
    assert harness.scheduler.logits([1, 2, 3]).result(TIMEOUT_S) == history_of([1, 2, 3])


def test_a_callback_that_raises_fails_only_its_own_request(harness):
    broken, sound = harness.submit([1], on_token=lambda _: 1 / 0), harness.submit([1])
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


def test_a_finalizer_that_interrupts_submit_does_not_wait_for_the_scheduler(harness):
    with harness.held() as running, harness.scheduler._queue.lock:
        harness.scheduler.abort(running.request, wait=True)
        assert not running.run.done()
    running.run.result(TIMEOUT_S)
    assert len(running.tokens) == 1


def test_a_fault_in_the_scheduler_itself_leaves_no_client_waiting(harness, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Policy, "next_batch", lambda *_: 1 / 0)
        jobs = harness.submit_all([harness.job([1]), harness.job([2])])
        assert [type(job.run.exception(TIMEOUT_S)) for job in jobs] == [ZeroDivisionError] * 2
    harness.finish(harness.submit([1]))
    harness.check_pages()
