"""A real scheduler over a fake backend, whose pages hold enough to show any misuse of them."""

import random
import threading
from bisect import bisect_right
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace

from kogtune import KogtuneError
from kogtune.engine.backends.batch import StepOutput, VerifiedStep
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.runtime.request import Request
from kogtune.engine.runtime.scheduler import Scheduler
from kogtune.engine.sampling.sampler import Sampler
from kogtune.engine.speculation.draft_model import ModelDrafter
from kogtune.engine.speculation.speculator import Speculator
from kogtune.engine.text.forks import find_forks
from kogtune.engine.text.tokenizer import ByteTokenizer
from kogtune.engine.tuning.selection import Choice
from kogtune.kernels.paging import MAX_BATCH, NULL_PAGE, PAGE_SIZE, CacheLayout, pages_for

TIMEOUT_S = 60
VOCAB = 200
TURN_END = 7
DECODED = "decoded"


class Injected(Exception):
    """A failure that a test asked for."""


def text(length, seed=0):
    return random.Random(seed).choices(range(100), k=length)


def history_of(tokens, history=0):
    for token in tokens:
        history = hash((history, token))
    return history


def reply_alone(prompt, count, end_tokens=()):
    """Each token depends on every earlier one and its position, so a wrong cache changes the reply."""
    history, reply = history_of(prompt), []
    while len(reply) < count and not (reply and reply[-1] in end_tokens):
        reply.append(history % VOCAB)
        history = history_of(reply[-1:], history)
    return reply


@dataclass(slots=True)
class Slot:
    """What a page holds for one position."""

    table: int
    before: int  # the hash of the tokens before it
    history: int  # and with it
    bits: object  # how it was computed, which changes a real backend's last bits: DECODED, or its chunk's edges
    key: object = ...  # the cache key of the first request that decoded from it


class FakeBackend:
    runs_ahead = False

    def __init__(self, max_batch, max_context, windows, chunk, pool_pages, state_slots=0):
        layout = CacheLayout(windows)
        pool_pages = pool_pages or 1 + max_batch * layout.tables * (pages_for(max_context) + 1)
        self.placement = SimpleNamespace(
            max_batch=max_batch,
            cache_layout=layout,
            pool_pages=pool_pages,
            prefill_chunk=chunk,
            state_slots=state_slots,
        )
        self.placement.spec = SimpleNamespace(dims=SimpleNamespace(vocab=VOCAB, experts=None, mtp=False))
        self.windows, self.cache_epoch = layout.table_windows, 0
        self.is_launched = self.is_paused = self.is_abandoned = False
        self.holds_old_pages = False  # between the launches of a speculator's run, the scheduler can't take any back
        self.spoil = lambda token: token
        self.steps_after_pause = 0  # a kernel runs ahead of the host
        self.calls = []  # ("prefill" or "replay", start, end) and ("run", the batch's seeds, steps)
        self.keys, self.bits_seen = {}, defaultdict(set)  # by the request's seed
        self.before_work = lambda kind: None
        self.before_write = lambda page: None
        self.abandoned = threading.Event()
        self.wipe()

    def wipe(self):
        self.pool = defaultdict(lambda: [None] * PAGE_SIZE)
        self.states = {}  # by slot: the history at each position that the state can go on from

    def calls_of(self, kind):
        return [call[1:] for call in self.calls if call[0] == kind]

    def prefill(self, run):
        assert 0 < len(run.token_ids) <= self.placement.prefill_chunk or self.holds_old_pages
        self._fill("prefill", run, (run.start, run.start + len(run.token_ids)))

    def replay(self, run):
        self._fill("replay", run, DECODED)

    def copy_state(self, source, target):
        assert not self.is_launched and source != target
        self.states[target] = {}
        self.before_work("copy")
        self.states[target] = self.states[source].copy()

    def copy_page(self, source, target):
        assert not self.is_launched
        self.before_work("copy")
        self.before_write(target)
        self.pool[target] = self.pool[source].copy()

    def run(self, batch):
        assert not self.is_launched
        assert 0 < len(batch) <= self.placement.max_batch
        self.calls.append(call := ["run", [entry.sampler.seed for entry in batch], 0])
        self.is_launched, spare_steps = True, self.steps_after_pause
        try:
            live = {index: (entry.token, self._enter(entry)) for index, entry in enumerate(batch)}
            for step in count():
                self.before_work("step")
                outputs = []
                for index, (token, before) in list(live.items()):
                    entry = batch[index]
                    history = self._write(entry.pages, entry.position + step, before, token, DECODED)
                    self.states[entry.state] = {entry.position + step + 1: history}
                    outputs.append(StepOutput(index, self.spoil(history % VOCAB)))
                    live[index] = entry.known[step] if step < len(entry.known) else outputs[-1].token, history
                    if step + 1 == entry.sampler.max_tokens or history % VOCAB in entry.sampler.end_tokens:
                        del live[index]
                call[2] += 1
                yield outputs
                spare_steps -= self.is_paused
                if not live or spare_steps < 0:
                    return
        except Injected:
            self.wipe()
            raise
        finally:
            self.is_launched = False

    def verify(self, batch, drafts, steps, lookups):
        """Write every row, as a kernel does, so that rejected drafts leave wrong entries behind."""
        assert len(batch) + sum(len(draft.tokens) for draft in drafts) <= MAX_BATCH
        self.calls.append(("verify", [len(draft.tokens) for draft in drafts]))
        self.before_work("step")
        outputs = []
        for index, (entry, draft) in enumerate(zip(batch, drafts, strict=True)):
            assert len(draft.tokens) < entry.sampler.max_tokens
            history, chosen, counts = self._enter(entry), entry.token, True
            self.states[entry.state] = {}
            for step, token in enumerate([entry.token, *draft.tokens]):
                counts &= token == chosen and not (step and token in entry.sampler.end_tokens)
                history = self._write(entry.pages, entry.position + step, history, token, DECODED)
                chosen, self.states[entry.state][entry.position + step + 1] = history % VOCAB, history
                outputs += [StepOutput(index, chosen, None, len(draft.tokens))] * counts
        yield VerifiedStep(outputs, dict(enumerate(drafts)))

    def logits(self, token_ids, pages, state):
        self._fill("logits", TokenRun(token_ids, 0, pages, state), DECODED)
        if self.is_abandoned:
            raise KogtuneError("the work was abandoned")
        return history_of(token_ids)

    def warm_up(self):
        self.wipe()

    def pause(self):
        self.is_paused = True

    def abandon(self):
        self.is_abandoned = True
        self.abandoned.set()

    def _fill(self, kind, run, bits):
        token_ids, start, pages, state, _ = run
        assert not self.is_launched
        self.calls.append((kind, start, start + len(token_ids)))
        history = self._read(pages, start)[0]
        self._check_state(state, start, history)
        self.states[state] = {}
        self._will_write(pages, start, len(token_ids))
        for position in range(start, start + len(token_ids)):  # what a failure leaves behind
            self._write(pages, position, 0, -1, None)
        self.before_work(kind)
        for position, token in enumerate(token_ids, start):
            history = self._write(pages, position, history, token, bits)
        self.states[state] = {start + len(token_ids): history}

    def _check_state(self, state, position, history):
        if self.placement.state_slots:
            assert 0 <= state < self.placement.state_slots
            assert position == 0 or self.states[state][position] == history

    def _enter(self, entry):
        """Check an entry's pages, and return its history."""
        history, slots = self._read(entry.pages, entry.position)
        self._check_state(entry.state, entry.position, history)
        self._will_write(entry.pages, entry.position, entry.sampler.max_tokens)
        key = self.keys[entry.sampler.seed]
        for _, slot in slots:
            assert slot.key in (..., key), "two cache keys share a page"
            slot.key = key
        self.bits_seen[entry.sampler.seed].update((position, slot.bits) for position, slot in slots)
        return history

    def _read(self, pages, end):
        """Check that what a query at `end` attends to is one unbroken history. Return it, and the slots."""
        assert (len(pages), len(set(map(len, pages)))) == (len(self.windows), 1)
        histories, seen = set(), []
        for table, window in enumerate(self.windows):
            start = max(end + 1 - window, 0) if window else 0
            assert NULL_PAGE not in pages[table][start // PAGE_SIZE :]
            assert self.holds_old_pages or not any(pages[table][: start // PAGE_SIZE]), (
                "a page outside the window is still held"
            )
            slots = [self.pool[pages[table][at // PAGE_SIZE]][at % PAGE_SIZE] for at in range(start, end)]
            history = slots[0].before if start else 0
            for slot in slots:
                assert (slot.table, slot.before) == (table, history)
                history = slot.history
            histories.add(history)
            seen += enumerate(slots, start)
        [history] = histories
        return history, seen

    def _will_write(self, pages, start, length):
        assert length > 0
        for table in pages:
            for index in range(start // PAGE_SIZE, pages_for(start + length)):
                assert 0 < table[index] < self.placement.pool_pages
                self.before_write(table[index])

    def _write(self, pages, position, before, token, bits):
        history = hash((before, token))
        for table, row in enumerate(pages):
            self.pool[row[position // PAGE_SIZE]][position % PAGE_SIZE] = Slot(table, before, history, bits)
        return history


class FakeConfig:
    """Its tunings are the name of a source. "nearest" replaces the KV cache, as a new dtype does."""

    def __init__(self, backend):
        self._backend, self.in_use = backend, Choice(None, "default", "")

    def apply(self, context):
        assert not self._backend.is_launched

    def would_change(self, tunings):
        return True

    def update(self, tunings):
        assert not self._backend.is_launched
        self.in_use = Choice(None, tunings, "")
        if tunings == "nearest":
            self._backend.cache_epoch += 1
            self._backend.wipe()


class FakeReporter:
    def __init__(self):
        self.is_busy, self.recorded = False, []

    @contextmanager
    def busy(self):
        assert not self.is_busy
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy = False

    def record(self, choice, context, prompt_tokens, times):
        assert self.is_busy
        self.recorded.append((prompt_tokens, len(times.arrivals)))


class Harness:
    """A scheduler and its fakes. A job's seed is its number, counted from 0."""

    def __init__(
        self, max_batch=1, max_context=2048, windows=(0,), chunk=512, pool_pages=None, accuracy=None, state_slots=0
    ):
        """With `accuracy`, a second fake backend drafts, and that share of its tokens is right."""
        self.backend = FakeBackend(max_batch, max_context, windows, chunk, pool_pages, state_slots)
        self.reporter = FakeReporter()
        speculator = None
        if accuracy is not None:
            draft, draws = FakeBackend(max_batch, max_context, windows, chunk, pool_pages), random.Random(0)
            draft.keys, draft.before_write = self.backend.keys, self._check_sole_holder
            draft.spoil = lambda token: token if draws.random() < accuracy else (token + 1) % VOCAB
            draft.holds_old_pages = self.backend.holds_old_pages = True
            speculator = Speculator(
                self.backend, ModelDrafter(draft, FakeConfig(draft), range(len(draft.windows)), VOCAB)
            )
        self.scheduler = Scheduler(self.backend, FakeConfig(self.backend), self.reporter, speculator)
        self.backend.before_write = self._check_sole_holder
        self._seeds = count()

    def job(self, prompt, count=3, key=None, end_tokens=(), abort_after=None, on_token=lambda made: None):
        """Return a job for `submit_all`. `on_token` is given the number of tokens so far."""
        sampler = Sampler(count, seed=next(self._seeds), end_tokens=frozenset(end_tokens))
        forks = find_forks(ByteTokenizer(), prompt, {TURN_END}) if self.backend.placement.state_slots else ()
        job = SimpleNamespace(request=Request(prompt, sampler, False, len(prompt) + count, key, forks=forks), tokens=[])
        self.backend.keys[sampler.seed] = key

        def receive(token):
            assert self.reporter.is_busy
            job.tokens.append(token.id)
            on_token(len(job.tokens))
            if len(job.tokens) == abort_after:
                self.scheduler.abort(job.request, wait=True)  # on its own thread, it must not wait

        job.receive = receive
        return job

    def submit_all(self, jobs):
        with self.scheduler._queue.lock:  # so that each job has its `run` before it starts
            for job, run in zip(jobs, self.scheduler.submit_all((it.request, it.receive) for it in jobs), strict=True):
                job.run = run
        return jobs

    def submit(self, *arguments, **options):
        return self.submit_all([self.job(*arguments, **options)])[0]

    def finish(self, *jobs):
        """Wait for jobs, and check that each got the reply that it gets alone."""
        for job in jobs:
            job.run.result(TIMEOUT_S)
            sampler = job.request.sampler
            assert job.tokens == reply_alone(job.request.prompt, sampler.max_tokens, sampler.end_tokens)
            self.check_bits(job)

    def cached_tokens(self, prompt, count=3, **options):
        self.finish(job := self.submit(prompt, count, **options))
        return job.run.result().cached_tokens

    def check_bits(self, job):
        """Check that all that a job decoded from, after its cached prefix, was computed as it is when it runs alone."""
        cached, last = job.run.result().cached_tokens, len(job.request.prompt) - 1
        edges = sorted({*range(cached, last, self.backend.placement.prefill_chunk), *job.request.forks, last})
        for position, bits in self.backend.bits_seen.pop(job.request.sampler.seed, ()):
            after = bisect_right(edges, position)
            assert position < cached or bits == (DECODED if position >= last else (edges[after - 1], edges[after]))

    def check_pages(self):
        """Check that each page is free, or has just the references that the sequences and the cache account for."""
        policy = self.scheduler._runner.policy
        held, cached = self._holders(), policy.kv.cache._entries.keys()
        pages, free = range(1, policy.kv.pool.size), policy.kv.pool._free
        assert [policy.kv.pool.references(page) for page in pages] == [held[it] + (it in cached) for it in pages]
        assert sorted(free) == [page for page in pages if not held[page] and page not in cached]
        if snapshots := policy.kv.snapshots:
            live = [it.pages.state for it in policy.running if it.pages.has_state]
            slots = [*live, *snapshots._free, *(kept.slot for kept in snapshots._kept.values())]
            assert sorted(slots) == list(range(self.backend.placement.state_slots))
        stats = self.scheduler.stats()
        assert (stats.used_pages, stats.cached_pages) == (len(held), len(cached - held.keys()))

    @contextmanager
    def held(self, release=None):
        """Keep a request running, at its first token, until the block ends."""
        started, release = threading.Event(), release or threading.Event()
        job = self.submit([9], 50, on_token=lambda _: (started.set(), release.wait(TIMEOUT_S)))
        assert started.wait(TIMEOUT_S)
        try:
            yield job
        finally:
            release.set()

    def _holders(self):
        running = self.scheduler._runner.policy.running
        return Counter(page for it in running for table in it.pages.tables for page in table if page != NULL_PAGE)

    def _check_sole_holder(self, page):
        assert self._holders()[page] <= 1, "a write to a shared page"


def fail_once(backend, kind, after=0):
    """Make the backend's next work of this kind raise, after `after` that succeed."""
    calls = count()

    def before_work(now):
        if now == kind and next(calls) == after:
            raise Injected

    backend.before_work = before_work
