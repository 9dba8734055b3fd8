"""Builds a reply's text and figures from the tokens that the scheduler emits."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal

from kogtune.db.lookup import Source
from kogtune.engine.loader.target import Target
from kogtune.engine.runtime.core import EngineCore
from kogtune.engine.runtime.request import Request
from kogtune.engine.runtime.sequence import RunInfo, Token
from kogtune.engine.sampling.logprobs import TokenLogprobs
from kogtune.engine.text.detokenizer import Detokenizer
from kogtune.engine.tuning.reporter import decode_speed

FinishReason = Literal["stop", "length", "cancelled"]

_CONTEXT_TOKENS = 8  # the detokenizer sees this much of a plain prompt, so that the reply keeps a leading space


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]  # an end token is included, and has no text
    finish_reason: FinishReason
    config_source: Source
    random_weights: bool  # the model is a `shape:`, so the reply means nothing
    first_token_ms: float | None  # from the start of prefill, so without the time spent in the queue
    tokens_per_s: float | None  # from the first token to the last; None for fewer than two
    cached_tokens: int = 0  # prompt tokens that needed no prefill
    queue_ms: float = 0.0  # the wait for a place in the batch, before prefill began
    logprobs: list[TokenLogprobs] | None = None  # one for each of `token_ids`, if they were asked for
    reasoning: str | None = None  # the thoughts, where `text` leaves them out
    steps: int = 0  # the model's decode passes: one for each token, less the drafts that were accepted
    drafted_tokens: int = 0  # the drafts that those passes checked


class ReplyBuilder:
    def __init__(self, core: EngineCore, request: Request) -> None:
        self._core, self._request = core, request
        self._detokenizer = _detokenizer(core.target, request)
        self._pieces: list[str] = []
        self.tokens: list[Token] = []
        self.finish_reason: FinishReason | None = None  # set by the reply's last token

    def push(self, token: Token) -> str:
        """Add a token, and return the text that it completes."""
        sampler = self._request.sampler
        self.tokens.append(token)
        is_end = token.id in sampler.end_tokens
        piece = "" if is_end else self._detokenizer.push(token.id)
        if is_end or len(self.tokens) == sampler.max_tokens:
            self.finish_reason = "stop" if is_end else "length"
            piece += self._detokenizer.flush()
        self._pieces.append(piece)
        return piece

    def build(self, run: Future[RunInfo]) -> Reply:
        """Return the reply of the tokens so far. This waits for `run`, the future that `submit` returned."""
        has_run = not run.cancelled() and run.exception() is None
        info = run.result() if has_run else RunInfo(self._core.config.source(self._request.context), cached_tokens=0)
        has_logprobs = self._request.sampler.logprobs is not None
        times = [token.elapsed_s for token in self.tokens]
        return Reply(
            text="".join(self._pieces),
            token_ids=[token.id for token in self.tokens],
            finish_reason=self.finish_reason or "cancelled",
            config_source=info.config_source,
            random_weights=self._core.target.source.random_weights,
            first_token_ms=times[0] * 1e3 if times else None,
            tokens_per_s=decode_speed(times) if len(times) > 1 else None,
            cached_tokens=info.cached_tokens,
            queue_ms=info.queue_ms,
            logprobs=[token.logprobs for token in self.tokens if token.logprobs] if has_logprobs else None,
            steps=self.tokens[-1].steps if times else 0,
            drafted_tokens=self.tokens[-1].drafted if times else 0,
        )


def _detokenizer(target: Target, request: Request) -> Detokenizer:
    if request.grammar:  # the text must be exactly the bytes that the grammar matched
        return Detokenizer(target.source.grammars.tokenizer, keeps_space=True)
    return Detokenizer(target.tokenizer, () if request.is_chat else request.prompt[-_CONTEXT_TOKENS:])
