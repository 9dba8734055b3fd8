"""A reply, as it streams and once it is whole."""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from kogtune.db.lookup import Source
from kogtune.engine.loader.target import Target
from kogtune.engine.runtime.request import Request
from kogtune.engine.text.detokenizer import Detokenizer

FinishReason = Literal["stop", "length", "cancelled"]

_CONTEXT_TOKENS = 8  # of a plain prompt, so that its continuation keeps a leading space


def decode_speed(times: Sequence[float]) -> float:
    """Tokens/s from the first token to the last, given when each of two or more arrived."""
    return (len(times) - 1) / (times[-1] - times[0])


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]  # an end token is included, and has no text
    finish_reason: FinishReason
    config_source: Source
    random_weights: bool  # the model is a shape, so the reply means nothing
    first_token_ms: float | None
    tokens_per_s: float | None  # from the first token to the last; None for fewer than two
    cached_tokens: int = 0  # of the prompt, that needed no prefill


class Stream(Iterator[str]):
    """A reply's text, one piece for each token. A piece is empty while a character is incomplete.

    Closing or dropping a stream cancels the rest of the reply.
    """

    def __init__(
        self,
        tokens: Generator[int, None, None],
        request: Request,
        target: Target,
        source: Source,
        cached_tokens: int,
        turn: "threading.RLock",
    ) -> None:
        self._tokens, self._sampling, self._source, self._turn = tokens, request.sampler, source, turn
        self._text = Detokenizer(target.tokenizer, () if request.is_chat else request.prompt[-_CONTEXT_TOKENS:])
        self._random_weights, self._cached_tokens = target.source.random_weights, cached_tokens
        self._token_ids: list[int] = []
        self._pieces: list[str] = []
        self._times: list[float] = []
        self._unread: deque[str | Exception] = deque()
        self._finish_reason: FinishReason | None = None
        self._started = time.perf_counter()

    def __next__(self) -> str:
        with self._turn:
            if not self._unread and not self._finish_reason:
                self._receive()
            if not self._unread:
                raise StopIteration
            if isinstance(piece := self._unread.popleft(), Exception):
                raise piece
            return piece

    def reply(self) -> Reply:
        """Wait for the rest, and return all of it."""
        for _ in self:
            pass
        times = self._times
        return Reply(
            text="".join(self._pieces),
            token_ids=list(self._token_ids),
            finish_reason=self._finish_reason or "cancelled",
            config_source=self._source,
            random_weights=self._random_weights,
            first_token_ms=(times[0] - self._started) * 1e3 if times else None,
            tokens_per_s=decode_speed(times) if len(times) > 1 else None,
            cached_tokens=self._cached_tokens,
        )

    def close(self) -> None:
        with self._turn:
            self._finish("cancelled")
            self._unread.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _with_tokens(self) -> Iterator[tuple[int, str]]:
        """Each piece with its token, for a reader that must see the special ones. Nothing may have been read yet."""
        return ((self._token_ids[index], piece) for index, piece in enumerate(self))

    def _run_to_end(self) -> None:
        """Give up the backend to another request. What is unread stays here to be read."""
        while not self._finish_reason:
            self._receive()

    def _receive(self) -> None:
        try:
            token = next(self._tokens)
        except StopIteration:  # the request was abandoned
            self._finish("cancelled")
            return
        except BaseException as error:
            self._finish("cancelled")
            if not isinstance(error, Exception):
                raise
            self._unread.append(error)  # for this stream's reader, who may not be the caller
            return
        self._times.append(time.perf_counter())
        self._token_ids.append(token)
        ended = token in self._sampling.end_tokens
        piece = "" if ended else self._text.push(token)
        if ended or len(self._token_ids) == self._sampling.max_tokens:
            self._finish("stop" if ended else "length")
            piece += self._text.flush()
        self._pieces.append(piece)
        self._unread.append(piece)

    def _finish(self, reason: FinishReason) -> None:
        self._finish_reason = self._finish_reason or reason
        self._tokens.close()
