"""The server with several requests in one batch."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune.engine.runtime.scheduler import SchedulerStats
from kogtune.server.events import Accepted, Delta
from kogtune.server.handoff import Handoff
from kogtune.server.openai.renderer import ChatRenderer, CompletionRenderer
from kogtune.server.openai.requests import ChatBody, CompletionBody
from kogtune.server.parts import Text
from tests.support.servers import Script, chunks_of, in_a_thread, until

ENDLESS = {"prompt": "Hello", "max_tokens": 10**6}
WORDS = "one two three four five six seven eight nine ten"
TEXTS = st.lists(st.sampled_from([*'a "\\\n\r\0{}%é', "\u2028", "\ud800", "👩"])).map("".join)


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    db = tmp_path_factory.mktemp("store") / "store.duckdb"
    with in_a_thread(model("talker"), db, queue=1, max_batch=3, dtype="float32") as served:
        yield served


class Stepper:
    """Lets the real backend take one step at a time, and records each step's number of sequences."""

    def __init__(self, served, monkeypatch):
        self._served, self._usual = served, served.engine.core.backend.run
        self._permits, self._is_free = threading.Semaphore(0), False
        self.sizes, self.error = [], None
        monkeypatch.setattr(served.engine.core.backend, "run", self._run)

    def _run(self, batch):
        for outputs in self._usual(batch):
            assert self._is_free or self._permits.acquire(timeout=60)
            if error := self.error:
                self.error = None
                raise error
            self.sizes.append(len(outputs))
            yield outputs

    def until_batched(self, running, waiting=0):
        """Once all the requests are queued, take steps until one has decoded `running` of them."""
        until(lambda: sum(load(self._served)) == running + waiting)
        while self.sizes[-1:] != [running]:
            steps = len(self.sizes)
            self._permits.release()
            until(lambda steps=steps: len(self.sizes) > steps)

    def hold(self):
        self._permits, self._is_free = threading.Semaphore(0), False
        self.sizes.clear()

    def let_go(self):
        self._is_free = True
        self._permits.release()


@pytest.fixture
def stepper(served, monkeypatch):
    yield (stepper := Stepper(served, monkeypatch))
    stepper.let_go()
    served.until_admitted(0)
    until(lambda: load(served) == (0, 0))


def load(served):
    return served.metric("kogtune_requests_running"), served.metric("kogtune_requests_waiting")


def pages(served):
    return {state: served.metric("kogtune_kv_pages", state=state) for state in ("used", "cached", "free")}


def body(number, **changes):
    return {"prompt": [100 + number, 7], "max_tokens": 12, "ignore_eos": True, "temperature": 0} | changes


def test_a_full_batch_runs_while_the_queue_waits_and_the_next_is_refused(served, stepper):
    queued_s = served.metric("kogtune_queue_seconds_sum")
    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(served.ask, body(number)) for number in range(3)]
        stepper.until_batched(3)
        answers.append(pool.submit(served.ask, body(3)))
        until(lambda: load(served) == (3, 1))
        assert served.ask(body(4))[0] == 429
        assert pages(served)["used"] == 3
        stepper.let_go()
        extensions = [answer.result()[1]["kogtune"] for answer in answers]
    assert max(stepper.sizes) == extensions[0]["max_batch"] == 3
    assert extensions[-1]["queue_ms"] > 0
    queued_s = served.metric("kogtune_queue_seconds_sum") - queued_s
    assert queued_s == pytest.approx(sum(it["queue_ms"] for it in extensions) / 1e3)
    found = pages(served)
    assert (found["used"], sum(found.values())) == (0, served.engine.core.target.placement.pool_pages - 1)
    assert found["cached"] >= 4


def test_a_disconnect_or_a_stop_string_ends_only_its_own_request(served, stepper):
    stepper.let_go()
    whole = served.text(body(0, max_tokens=24, prompt_cache_key="alone"))
    stop = whole[len(whole) // 2 :][:8]
    assert whole.index(stop) > len(whole) // 4  # or it could end before the batch is full
    stepper.hold()
    with ThreadPoolExecutor(2) as pool:
        with served.sending(body(1, max_tokens=10**6, stream=True)):
            changes = {"prompt_cache_key": "stays"}, {"prompt_cache_key": "stops", "stop": stop}
            texts = [pool.submit(served.text, body(0, max_tokens=24, stream=True, **it)) for it in changes]
            stepper.until_batched(3)
        served.until_admitted(2)
        stepper.let_go()
        assert [text.result() for text in texts] == [whole, whole.partition(stop)[0]]


def test_a_failed_launch_fails_its_requests_but_not_the_waiting_one(served, stepper):
    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(served.ask, body(number)) for number in range(3)]
        stepper.until_batched(3)
        answers.append(pool.submit(served.ask, body(3)))
        until(lambda: load(served) == (3, 1))
        stepper.error = RuntimeError("a wait timed out")
        stepper.let_go()
        assert [answer.result()[0] for answer in answers] == [500, 500, 500, 200]
    assert served.ask(None, "/health")[0] == 200


def test_health_recovers_at_the_first_token_of_a_long_reply(served, stepper):
    served.engine.health.record_failure(RuntimeError("a wait timed out"))
    with served.sending(body(0)):
        assert served.ask(None, "/health")[0] == 503
        stepper.until_batched(1)
        until(lambda: served.ask(None, "/health")[0] == 200)
        assert load(served) == (1, 0)


def test_clients_that_take_turns_each_find_their_history(served):
    hits, histories = served.metric("kogtune_cache_hits_total"), [[200 + number] * 70 for number in range(3)]

    def cached(prompt):
        return served.ask({"prompt": prompt, "max_tokens": 1})[1]["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(history) for history in histories] == [0] * 3
    assert [cached([*history, 1, 2]) for history in histories] == [70] * 3
    assert served.metric("kogtune_cache_hits_total") == hits + 3


def test_the_schedulers_figures_each_reach_their_own_metric(model, db, monkeypatch):
    stats = SchedulerStats(running=1, waiting=2, pool_pages=13, used_pages=3, cached_pages=4, preemptions=6)
    monkeypatch.setattr("kogtune.engine.runtime.scheduler.Scheduler.stats", lambda _self: stats)
    with in_a_thread(model("tiny"), db) as served:
        assert (load(served), pages(served)) == ((1, 2), {"used": 3, "cached": 4, "free": 5})
        assert served.metric("kogtune_preemptions_total") == 6


def test_a_shutdown_lets_a_whole_batch_finish(model, db, monkeypatch):
    with in_a_thread(model("talker"), db, drain_s=60, max_batch=2) as served, ExitStack() as clients:
        script = Script(served, monkeypatch, WORDS, free=1)
        connections = [clients.enter_context(served.sending(ENDLESS | {"stream": True})) for _ in range(3)]
        served.until_admitted(3)
        served.server.should_exit = True
        until(lambda: not served.server.servers[0].is_serving())
        script.let_go.set()
        texts = ["".join(chunk["choices"][0]["text"] for chunk in chunks_of(it.getresponse())) for it in connections]
    assert texts == [WORDS] * 3


def test_events_that_arrive_together_wake_the_loop_once_and_keep_their_order(monkeypatch):
    async def run():
        loop, handoff, seen, wakeups = asyncio.get_running_loop(), Handoff(), [], []
        usual = loop.call_soon_threadsafe
        monkeypatch.setattr(loop, "call_soon_threadsafe", lambda call: wakeups.append(usual(call)))
        posts = [handoff.wrap(seen.append) for _ in range(8)]
        for step in range(3):
            for row, post in enumerate(posts):
                post(8 * step + row)
            await asyncio.sleep(0)
        monkeypatch.undo()
        return seen, len(wakeups)

    assert asyncio.run(run()) == (list(range(24)), 3)


@given(text=TEXTS, name=TEXTS, is_chat=st.booleans(), final=st.booleans(), running=st.booleans())
def test_a_chunk_of_text_is_the_protocols_json(text, name, is_chat, final, running):
    kind, prompt = (ChatBody, {"messages": [{"role": "user", "content": ""}]}) if is_chat else (CompletionBody, ENDLESS)
    options = {"stream": True, "stream_options": {"include_usage": final, "continuous_usage_stats": running}}
    accepted = Accepted(kind.parse(json.dumps(prompt | options).encode()), name, prompt_tokens=5, tokenizer=None)
    renderer = (ChatRenderer if is_chat else CompletionRenderer)(accepted)
    [line, *blank] = renderer.stream(Delta(Text(text), reply_tokens=2)).encode().splitlines()
    chunk = json.loads(line.removeprefix(b"data: "))
    choice = {"delta": {"content": text}} if is_chat else {"text": text}
    usage = {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7} if running else None
    assert blank == [b""]
    assert chunk == {
        **{key: chunk[key] for key in ("id", "created")},
        "object": "chat.completion.chunk" if is_chat else "text_completion",
        "model": name,
        "choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": None}],
        **({"usage": usage} if final or running else {}),
    }
