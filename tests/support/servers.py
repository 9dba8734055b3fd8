"""Real servers on loopback and plain HTTP clients, for tests and benchmarks. This module doesn't import torch."""

import http.client
import json
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

OVERSIZED = b'{"prompt": "%s"}' % (b"x" * (5 << 20))


class Served:
    def __init__(self, url, engine=None, process=None, server=None):
        self.url, self.engine, self.process, self.server = url, engine, process, server

    def connect(self):
        return closing(http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=120))

    @contextmanager
    def sending(self, body, path="/v1/completions", headers=None):
        """Send a request, and yield its connection. With no body, the request is a GET."""
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, content, headers or {})
            yield connection

    def ask(self, body, path="/v1/completions", headers=None):
        """Return the status, and the JSON body or the stream's chunks."""
        with self.sending(body, path, headers) as connection, connection.getresponse() as response:
            is_stream = "event-stream" in response.headers["content-type"]
            return response.status, list(chunks_of(response)) if is_stream else json.load(response)

    def text(self, body):
        status, answer = self.ask(body)
        assert status == 200, answer
        return "".join(chunk["choices"][0]["text"] for chunk in (answer if body.get("stream") else [answer]))

    def metric(self, name, **labels):
        with self.sending(None, "/metrics") as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = (sample for family in families for sample in family.samples)
        return next((it.value for it in samples if (it.name, it.labels) == (name, labels)), 0)

    def until_admitted(self, count):
        until(lambda: self.metric("kogtune_requests_admitted") == count)

    def client(self, api_key="none"):
        import openai

        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=self.url + "/v1", api_key=api_key, max_retries=0, http_client=direct)


def chunks_of(response):
    return (json.loads(line[len("data: ") :]) for line in response if line.startswith(b"data: {"))


def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def in_a_process(*arguments, **popen):
    command = [sys.executable, "-P", "-m", "kogtune", "serve", *map(str, arguments), "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            lines = []
            while (line := process.stdout.readline()) not in ("}\n", ""):
                lines.append(line)
            yield Served(json.loads("".join(lines) + line)["url"], process=process)
        finally:
            process.kill()


@contextmanager
def in_a_thread(
    folder,
    db,
    queue=64,
    api_key=None,
    name="it",
    port=0,
    separate_reasoning=False,
    drain_s=5,
    log_requests=False,
    **options,
):
    """Run a server in this process, so that a test can patch its `engine`."""
    from kogtune.db.store import Store
    from kogtune.engine.loader.target import Options, resolve
    from kogtune.engine.runtime.core import EngineCore
    from kogtune.server.async_engine import AsyncEngine
    from kogtune.server.running import Server, bind, url_of

    core = EngineCore(resolve(Options(folder, **{"device": "cpu", "max_batch": 8} | options)), Store(db))
    engine = AsyncEngine(core, [name] if isinstance(name, str) else name or (), queue, separate_reasoning)
    server = Server(engine, api_key, drain_s, log_requests)
    with bind("127.0.0.1", port) as bound:
        thread = threading.Thread(target=server.run_on, args=(bound, lambda: None), daemon=True)
        thread.start()
        try:
            until(lambda: server.started)
            yield Served(url_of(bound), engine, server=server)
        finally:
            server.should_exit = True
            thread.join()


class Script:
    """Makes the backend answer every request with the tokens of `text`. After `free` steps, it waits for `let_go`."""

    def __init__(self, served, monkeypatch, text, free=None):
        self.text, self.prompts, self.made = text, [], 0  # `prompts` has those that got a token, in that order
        self.began, self.let_go, self.ended = threading.Event(), threading.Event(), threading.Event()
        core = served.engine.core
        self._tokenizer, self._backend, self._free = core.target.tokenizer._tokenizer, core.backend, free
        self._usual_submit, self._steps, self._resumable = core.scheduler.submit, 0, {}
        monkeypatch.setattr(core.backend, "run", self._run)
        monkeypatch.setattr(core.scheduler, "submit", self._submit)

    def _submit(self, request, on_token):
        unseen = [self._tokenizer.decode(request.prompt)]

        def record(token):
            self.prompts += unseen
            unseen.clear()
            on_token(token)

        run = self._usual_submit(request, record)
        run.add_done_callback(lambda _run: self.ended.set())
        return run

    def _run(self, batch):
        from kogtune.engine.backends.batch import StepOutput
        from kogtune.engine.kvcache.token_run import TokenRun

        tokens = [*self._tokenizer.encode(self.text), self._tokenizer.eos_token_id]
        starts = [self._resumable.pop((it.pages[0][0], it.position, it.token), 0) for it in batch]
        rests = [tokens[start:][: it.sampler.max_tokens] for it, start in zip(batch, starts, strict=True)]
        steps = 0
        self.began.set()
        try:
            while outputs := [StepOutput(index, rest[steps]) for index, rest in enumerate(rests) if steps < len(rest)]:
                if self._free is not None and self._steps >= self._free:
                    assert self.let_go.wait(60)
                self.made += len(outputs)
                self._steps, steps = self._steps + 1, steps + 1
                yield outputs
                if self._backend.is_paused:
                    return
        finally:
            for entry, start, rest in zip(batch, starts, rests, strict=True):
                if steps and (said := rest[:steps]) and not self._backend.is_abandoned:
                    # The prefix cache keeps these positions, and a later request may read them.
                    run = TokenRun([entry.token, *said[:-1]], entry.position, entry.pages, entry.state)
                    self._backend.prefill(run)
                    self._resumable[entry.pages[0][0], entry.position + len(said), said[-1]] = start + len(said)


class Crowd:
    """32 clients at once. Some disconnect, and some send malformed or oversized requests.

    A reply is the same to the bit only after the same cached prefix. So each request has a `prompt_cache_key` of its
    own, and finds nothing cached. The finished requests' pages then fill the pool, which also exercises eviction.
    """

    def __init__(self, served, bodies, good_share=0.6):
        self._served, self._bodies = served, bodies
        self._weights = 2 * [good_share / 2] + 4 * [(1 - good_share) / 4]
        self._alone = [served.text(body | {"prompt_cache_key": f"alone {at}"}) for at, body in enumerate(bodies)]
        assert len(set(self._alone)) == len(bodies)

    def run(self, seeds):
        """Send a request for each new seed, and count them by kind. A wrong answer raises."""
        with ThreadPoolExecutor(32) as pool:
            return Counter(pool.map(self._one, seeds))

    def _one(self, seed):
        chance, served = random.Random(seed), self._served
        body, alone = chance.choice(list(zip(self._bodies, self._alone, strict=True)))
        body = body | {"prompt_cache_key": f"request {seed}"}
        [kind] = chance.choices(
            ["whole", "streamed", "left early", "left late", "malformed", "oversized"], self._weights
        )
        if kind in ("whole", "streamed"):
            assert served.text(body | {"stream": kind == "streamed"}) == alone
        elif kind == "malformed":
            spoiled = [json.dumps(body).encode()[: chance.randrange(20)], body | {"n": 0}, body | {"prompt": [-1]}]
            assert served.ask(chance.choice(spoiled))[0] == 400
        elif kind == "oversized":
            assert served.ask(OVERSIZED)[0] == 413
        else:
            with served.sending(body | {"stream": True, "max_tokens": 10**6, "ignore_eos": True}) as connection:
                if kind == "left late":
                    with connection.getresponse() as response:
                        first = next(chunks_of(response))["choices"][0]["text"]
                    assert alone.startswith(first)
        return kind
