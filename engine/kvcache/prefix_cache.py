"""What the KV cache holds between requests, so that a prompt is prefilled only from where it differs."""

from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import compress, count
from operator import ne
from typing import Any

from kogtune.engine.backends.base import Backend
from kogtune.engine.reference.transformer import chunks
from kogtune.engine.runtime.request import Request


class PrefixCache:
    def __init__(self) -> None:
        self._tokens: list[int] = []  # each has its entries in every layer

    def forget(self) -> None:
        self._tokens = []

    def reusable(self, prompt: Sequence[int]) -> int:
        """Never the last token, which must be run for its logits."""
        most = min(len(self._tokens), len(prompt) - 1)
        return min(next(compress(count(), map(ne, self._tokens, prompt)), most), most)

    def decode(self, backend: Backend[Any], request: Request, cached: int) -> Generator[int, None, None]:
        """As the backend's, but it ends between two chunks of prefill if the request is abandoned.

        `cached` is what `reusable` gave.
        """
        prompt, held = request.prompt, self._tokens
        del held[cached:]
        try:
            for start, chunk in chunks(prompt[cached:-1], cached):
                if request.abandoned.is_set():
                    return
                backend.prefill(chunk, start)
                held += chunk
            newest = prompt[-1]
            with closing(backend.decode(prompt, request.sampler, cached=len(held))) as tokens:
                for token in tokens:
                    held.append(newest)
                    newest = token
                    yield token
        except Exception:
            self.forget()  # a kernel that failed may have written anywhere
            raise
