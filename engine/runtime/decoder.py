"""A loaded model that serves requests in turn, each with the config for its context."""

import inspect
import logging
import threading
import weakref
from collections.abc import Generator, Sequence
from contextlib import nullcontext

from torch import Tensor

from kogtune.db.lookup import Source
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.kvcache.prefix_cache import PrefixCache
from kogtune.engine.loader.target import Target
from kogtune.engine.runtime.reply import Reply, Stream
from kogtune.engine.runtime.request import Prompt, Request, checked_ids, make_request
from kogtune.engine.sampling.params import SamplingParams
from kogtune.engine.tuning.device_locks import loading
from kogtune.engine.tuning.reporter import UsageReporter
from kogtune.engine.tuning.selection import Choice, Tunings
from kogtune.engine.tuning.watcher import TuningWatcher

log = logging.getLogger("kogtune")


class Decoder:
    def __init__(self, target: Target, store: Store) -> None:
        target.source.check(target.placement.spec)
        self._tunings = Tunings(target, store)
        self._target = self._tunings.target
        _ = (
            self._target.source.end_tokens,
            self._target.source.sampling_defaults,
        )  # a bad file shows before the weights load
        choice = self._tunings.choose(context=1)
        if choice.source == "default":
            log.warning("Using the default config: %s.", choice.reason)
        elif self._tunings.fault and store.exists():
            log.warning("Using a tuning that came with kogtune: %s.", self._tunings.fault)
        if target.source.random_weights:
            log.info("%s has random weights, so its output means nothing.", target.source.name)
        self._backend, _ = self._target.load()
        self._backend.configure(choice.config)
        self._prefix_cache = PrefixCache()
        self._turn = threading.RLock()
        self._latest: tuple[weakref.ref[Stream], Generator[int, None, None]] | None = None
        self._latest_context = 1
        self._working, self._refused = choice, set[object]()
        self._folder = store.folder
        self._reporter = UsageReporter(self._target, self._folder)
        weakref.finalize(self, TuningWatcher(self._tunings, store, self._reporter, self._follow).stop)

    @property
    def backend(self) -> str:
        """`hopper`, `portable` or `torch`."""
        return self._target.backend.name

    @property
    def config_source(self) -> Source:
        """`tuned`, `nearest` or `default`, for contexts of up to 1,024 tokens. A reply names its own."""
        return self._choose(self._tunings, context=1).source

    @property
    def devices(self) -> list[str]:
        """Where each shard is, such as `["cuda:0", "cuda:1"]`."""
        return self._target.placement.addresses

    @property
    def max_context(self) -> int:
        """How many tokens a prompt and its reply may come to."""
        return self._target.placement.max_context

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        temperature: float | None = 0.0,
        seed: int | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        ignore_end: bool = False,
    ) -> Reply:
        """Continue text or token ids, or answer chat messages.

        The reply ends at an end token (unless `ignore_end`), at `max_tokens`, or when the context is full. A
        temperature or filter of None is the one in the checkpoint's generation config.
        """
        with self.stream(
            prompt, max_tokens, temperature, seed, top_k=top_k, top_p=top_p, min_p=min_p, ignore_end=ignore_end
        ) as stream:
            return stream.reply()

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        temperature: float | None = 0.0,
        seed: int | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        ignore_end: bool = False,
    ) -> Stream:
        """As `generate`, but yields the text as it is made."""
        params = SamplingParams(temperature, seed, top_k, top_p, min_p)
        if temperature == 0 and params.has_filter:
            log.warning("top_k, top_p and min_p change nothing at a temperature of 0; give a higher one.")
        return self._start(make_request(self._target, prompt, max_tokens, params, ignore_end))

    def logits(self, token_ids: Sequence[int]) -> Tensor:
        """`[len(token_ids), vocab]` in fp32 on the CPU, each position computed by the decode path."""
        ids = checked_ids(self._target, token_ids)
        with self._turn:
            self._take_turn(len(ids))
            self._prefix_cache.forget()
            with self._reporter.busy():
                return self._backend.logits(ids)

    def _start(self, request: Request) -> Stream:
        with self._turn:
            choice = self._take_turn(request.context)
            cached = self._prefix_cache.reusable(request.prompt)
            tokens = self._reporter.serving(self._prefix_cache.decode(self._backend, request, cached), request, choice)
            stream = Stream(tokens, request, self._target, choice.source, cached, self._turn)
            self._latest = weakref.ref(stream), tokens
        return stream

    def _take_turn(self, context: int) -> Choice:
        """There is one cache, so an earlier reply that someone may still read is finished first."""
        if self._latest:
            reader, tokens = self._latest
            if stream := reader():
                stream._run_to_end()
            tokens.close()  # another thread may have dropped the stream, and not yet cancelled it
        self._latest_context = context
        with self._reporter.busy():
            return self._configure(self._tunings, context)

    def _follow(self, tunings: Tunings) -> None:
        """From the background. A new config is loaded now if no reply is under way, or else before the next."""
        is_new = tunings.choose(self._latest_context).config != self._working.config
        # A job of the daemon's would blur the map of the chiplets.
        with loading(self._folder) if is_new else nullcontext(), self._turn:
            self._refused = set()
            if is_new and (not self._latest or inspect.getgeneratorstate(self._latest[1]) == inspect.GEN_CLOSED):
                with self._reporter.busy():
                    self._configure(tunings, self._latest_context)
            self._tunings = tunings
        log.info("The store's tunings have changed, and apply from the next request.")

    def _configure(self, tunings: Tunings, context: int) -> Choice:
        """A config that won't load costs a warning, and no request."""
        choice, spec = self._choose(tunings, context), self._target.placement.spec
        if len({self._backend.compute_dtype(it.config, spec) for it in (choice, self._working)}) > 1:
            self._prefix_cache.forget()  # the cache is made anew
        try:
            self._backend.configure(choice.config)
        except (KogtuneError, RuntimeError) as error:
            if choice.config == self._working.config:
                raise
            log.warning("Keeping the config in use, as the new one failed: %s.", first_line(error))
            self._refused.add(choice.config)
            return self._configure(tunings, context)
        self._working = choice
        return choice

    def _choose(self, tunings: Tunings, context: int) -> Choice:
        if (choice := tunings.choose(context)).config not in self._refused:
            return choice
        source: Source = "default" if self._working.source == "default" else "nearest"
        return Choice(self._working.config, source, "the stored config failed to load")
