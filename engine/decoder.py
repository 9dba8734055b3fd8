"""A loaded model that serves requests in turn, each with the config for its context."""

import logging
import threading
import weakref
from collections.abc import Generator, Sequence

from torch import Tensor

from kogtune.db.lookup import Source
from kogtune.db.store import Store
from kogtune.engine.reply import Reply, Stream
from kogtune.engine.request import Prompt, checked_ids, end_tokens, make_request
from kogtune.engine.startup import Choice, Tunings
from kogtune.engine.target import Target

log = logging.getLogger("kogtune")


class Decoder:
    def __init__(self, target: Target, store: Store) -> None:
        target.source.check(target.placement.spec)
        self._tunings = Tunings(target, store)
        self._target = self._tunings.target
        self._end_tokens = end_tokens(self._target)
        self._first_choice = self._tunings.choose(context=1)
        if self._first_choice.source == "default":
            log.warning("Using the default config: %s.", self._first_choice.reason)
        if target.source.random_weights:
            log.info("%s has random weights, so its output means nothing.", target.source.name)
        self._backend, _ = self._target.load()
        self._backend.configure(self._first_choice.config)
        self._turn = threading.RLock()
        self._latest: tuple[weakref.ref[Stream], Generator[int, None, None]] | None = None

    @property
    def backend(self) -> str:
        """`hopper`, `portable` or `torch`."""
        return self._target.backend.name

    @property
    def config_source(self) -> Source:
        """`tuned`, `nearest` or `default`, for contexts of up to 1,024 tokens. A reply names its own."""
        return self._first_choice.source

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
        temperature: float = 0.0,
        seed: int | None = None,
        *,
        ignore_end: bool = False,
    ) -> Reply:
        """Continue text or token ids, or answer chat messages.

        The reply ends at an end token (unless `ignore_end`), at `max_tokens`, or when the context is full.
        """
        with self.stream(prompt, max_tokens, temperature, seed, ignore_end=ignore_end) as stream:
            return stream.reply()

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        temperature: float = 0.0,
        seed: int | None = None,
        *,
        ignore_end: bool = False,
    ) -> Stream:
        """As `generate`, but yields the text as it is made."""
        ends = frozenset() if ignore_end else self._end_tokens
        request = make_request(self._target, prompt, max_tokens, temperature, seed, ends)
        choice = self._tunings.choose(request.context)
        with self._turn:
            self._take_turn(choice)
            tokens = self._backend.decode(request.prompt, request.sampling)
            stream = Stream(tokens, request, self._target, choice.source, self._turn)
            self._latest = weakref.ref(stream), tokens
        return stream

    def logits(self, token_ids: Sequence[int]) -> Tensor:
        """`[len(token_ids), vocab]` in fp32 on the CPU, each position computed by the decode path."""
        ids = checked_ids(self._target, token_ids)
        with self._turn:
            self._take_turn(self._tunings.choose(len(ids)))
            return self._backend.logits(ids)

    def _take_turn(self, choice: Choice) -> None:
        """There is one cache, so an earlier reply that someone may still read is finished first."""
        if self._latest:
            reader, tokens = self._latest
            if stream := reader():
                stream._run_to_end()
            tokens.close()  # another thread may have dropped the stream, and not yet cancelled it
        self._backend.configure(choice.config)
