"""A request's state inside the scheduler, and the records that it gives its client."""

import time
from collections.abc import Callable
from typing import NamedTuple

from kogtune.db.lookup import Source
from kogtune.engine.kvcache.manager import Allocation, KVCacheManager
from kogtune.engine.kvcache.prefix_cache import Hit, TokenChain
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.runtime.request import Request
from kogtune.engine.sampling.logprobs import TokenLogprobs
from kogtune.engine.sampling.processor import LogitsProcessor
from kogtune.engine.speculation.drafter import DraftState
from kogtune.engine.tuning.reporter import TokenTimes
from kogtune.engine.tuning.selection import Choice
from kogtune.kernels.paging import PAGE_SIZE


class Token(NamedTuple):
    id: int
    elapsed_s: float  # since the request's prefill began
    logprobs: TokenLogprobs | None = None
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()  # on a reply's first token, for the prompt's tokens but the first
    steps: int = 0  # the reply's decode steps so far, with the one that made this token
    drafted: int = 0  # the drafts that they checked


class RunInfo(NamedTuple):
    """How a request was run."""

    config_source: Source
    cached_tokens: int
    queue_ms: float = 0.0  # from `submit` to the start of prefill


class Stretch(NamedTuple):
    """The part of a reply that one launch decoded."""

    choice: Choice
    tokens_before: int
    times: TokenTimes


class Sequence:
    """A request, its tokens so far, and its pages. Other threads only ever set `is_aborted`."""

    stretch: Stretch  # the longest so far; set on admission
    processor: LogitsProcessor | None = None  # set on admission, if the request needs one
    draft_state: DraftState  # set on admission, if the engine drafts

    def __init__(self, request: Request, on_token: Callable[[Token], object]) -> None:
        self.request, self.on_token = request, on_token
        self.tokens = list(request.prompt)  # the prompt, then the reply
        self.prefill_end = len(request.prompt) - 1  # the prompt's last token goes through decode, for its logits
        self.max_length = len(request.prompt) + request.sampler.max_tokens
        self.pages = Allocation(TokenChain(self.tokens, request.cache_key), len(request.prompt), request.forks)
        self.cached_tokens: int | None = None  # the length of its first hit; None until it is admitted
        self.submitted_at = time.perf_counter()
        self.started_at = 0.0  # when the backend first worked on it
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.steps = self.drafted = 0
        self.is_aborted = False

    @property
    def position(self) -> int:
        """The position of its next decode step, whose input is the last token."""
        return len(self.tokens) - 1

    @property
    def uncomputed(self) -> int:
        """How many tokens must be prefilled or replayed before it can decode."""
        return self.position - self.pages.computed

    @property
    def needs_replay(self) -> bool:
        """Whether its next uncomputed token first went through decode, so that prefill would give other bits."""
        return self.pages.computed >= self.prefill_end

    @property
    def scores_prompt(self) -> bool:
        """Whether it needs its prompt's logits, and so can't start from another request's cached tokens."""
        return self.request.sampler.prompt_logprobs is not None

    def append(self, token: int, logprobs: TokenLogprobs | None, now: float) -> None:
        """Add a token to the reply, and pass it to the client."""
        is_first = len(self.tokens) == len(self.request.prompt)
        self.tokens.append(token)
        scores = tuple(self.prompt_logprobs) if is_first else ()
        self.on_token(Token(token, now - self.started_at, logprobs, scores, self.steps, self.drafted))

    def steps_within(self, horizon: int) -> int:
        return min(horizon, self.max_length - len(self.tokens))

    def start_clock(self) -> None:
        self.started_at = self.started_at or time.perf_counter()

    def find_prefix(self, cache: KVCacheManager, chunk: int) -> Hit:
        """Return the cached prefix to start from, which never includes the last token.

        A preempted sequence must get the same bits again. So after its first hit it takes only its own pages, and
        within the prompt it resumes only at the edge of a chunk.
        """
        if (first_hit := self.cached_tokens) is None:
            limit = 0 if self.scores_prompt else self.position
            return cache.match(self.pages.chain, limit, foreign_limit=limit)
        hit = cache.match(self.pages.chain, self.position, first_hit)
        while first_hit < hit.length < self.prefill_end and hit.length not in self.request.forks:
            if not (excess := (hit.length - first_hit) % chunk):
                break
            edge = max((fork for fork in self.request.forks if fork < hit.length), default=0)
            hit = cache.match(self.pages.chain, max(hit.length - excess, edge), first_hit)
        return hit

    def run_to(self, end: int) -> TokenRun:
        """Return its uncomputed tokens before position `end`."""
        pages = self.pages
        return TokenRun(self.tokens[pages.computed : end], pages.computed, pages.tables, pages.state, self.tokens[end])

    def chunk_end(self, chunk: int) -> int:
        """Return where its next prefill or replay ends.

        Chunks count from its first hit, whatever else runs. A fork cuts one in two.
        """
        start, first_hit = self.pages.computed, self.cached_tokens or 0
        if self.needs_replay:
            return min(start + chunk, self.position)
        end = min(start + chunk, first_hit) if start < first_hit else start + chunk - (start - first_hit) % chunk
        return min(end, self._next_fork())

    def is_prefilling_for(self, other: "Sequence") -> bool:
        """Return whether `other` could share the next that this one will cache: a page's tokens, or a snapshot."""
        end = self._next_fork() if self.request.forks else self.pages.computed + PAGE_SIZE
        if self.pages.computed >= max(self.request.forks, default=end):
            return False
        is_shareable = self.request.cache_key == other.request.cache_key and end <= min(
            self.prefill_end, other.position
        )
        return is_shareable and not other.scores_prompt and self.tokens[:end] == other.tokens[:end]

    def _next_fork(self) -> int:
        """Return its first fork after what is computed, or else the end of its prefill."""
        return next((fork for fork in self.request.forks if fork > self.pages.computed), self.prefill_end)
