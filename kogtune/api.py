"""The public Python interface: a thin, blocking client of the scheduler."""

import os
from collections.abc import Iterable, Sequence

import torch

from kogtune.db.lookup import Source
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.runtime.core import EngineCore
from kogtune.engine.runtime.gather import gather_replies
from kogtune.engine.runtime.reply import Reply
from kogtune.engine.runtime.request import Prompt, checked_ids, make_request, make_requests, warn_of_unused_filters
from kogtune.engine.runtime.stream import Stream
from kogtune.engine.sampling.params import SamplingParams
from kogtune.engine.tuning.device_locks import loading

__all__ = ["Engine", "KogtuneError", "Reply", "Stream"]


class Engine:
    """A model, loaded with the best config that the store has for this device. It picks up new tunings as it runs.

    Any thread may call it. Requests start in the order of their arrival, and up to `max_batch` run at once.

    Args:
        model: a Hugging Face id, a checkpoint folder, or `shape:NAME`.
        device: "cpu", "cuda" or "cuda:N". By default a GPU, if there is one.
        backend: "hopper", "portable" or "torch". By default the fastest that can run.
        dtype: "bfloat16", "float16" or "float32". By default the checkpoint's.
        max_context: caps the KV cache. By default the model's own context, cut to what fits.
        db: the store. By default `KOGTUNE_DB`, else a file in the user's data folder.
        devices: in place of `device`, one device for each tensor-parallel rank, such as `[0, 1]`. A device that is
            named twice holds two ranks. "auto" takes the GPUs of the fastest stored tuning, or else the fewest that
            hold the model.
        max_batch: the most requests that are decoded together, from 1 to 8.
        quantize: "fp8" or "int4" rounds a 16-bit model's layers as they load. A quantised checkpoint needs no option.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: str | torch.device | None = None,
        backend: str | None = None,
        dtype: str | torch.dtype | None = None,
        max_context: int | None = None,
        db: str | os.PathLike[str] | None = None,
        devices: str | Sequence[str | int | torch.device] | None = None,
        max_batch: int = 1,
        quantize: str | None = None,
    ) -> None:
        options = Options(model, device, backend, dtype, max_context, devices, max_batch=max_batch, quantize=quantize)
        store = Store(db)
        with loading(store.folder):
            self._core = EngineCore(resolve(options), store)

    @property
    def backend(self) -> str:
        """The backend's name: `hopper`, `portable` or `torch`."""
        return self._core.backend.name

    @property
    def config_source(self) -> Source:
        """Where the config for contexts of up to 1,024 tokens comes from: `tuned`, `nearest` or `default`."""
        return self._core.config.source(context=1)

    @property
    def devices(self) -> list[str]:
        """Each rank's device, such as `["cuda:0", "cuda:1"]`."""
        return self._core.target.placement.addresses

    @property
    def max_context(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self._core.target.placement.max_context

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
        temperature or filter of None takes its value from the checkpoint's generation config.
        """
        with self.stream(
            prompt, max_tokens, temperature, seed, top_k=top_k, top_p=top_p, min_p=min_p, ignore_end=ignore_end
        ) as stream:
            return stream.reply()

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int = 64,
        temperature: float | None = 0.0,
        seed: int | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        ignore_end: bool = False,
    ) -> list[Reply]:
        """Like `generate` for each prompt, with up to `max_batch` decoded together. Replies are in the prompts' order.

        Every prompt is checked before any starts. If one fails, or on Ctrl-C, the rest are cancelled.
        """
        params = SamplingParams(temperature, seed, top_k, top_p, min_p)
        warn_of_unused_filters(params)
        return gather_replies(self._core, make_requests(self._core.target, prompts, max_tokens, params, ignore_end))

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
        """Like `generate`, but return at once with a stream that yields the text as it is made."""
        params = SamplingParams(temperature, seed, top_k, top_p, min_p)
        warn_of_unused_filters(params)
        return Stream(self._core, make_request(self._core.target, prompt, max_tokens, params, ignore_end))

    def logits(self, token_ids: Sequence[int]) -> torch.Tensor:
        """Return `[len(token_ids), vocab]` logits in fp32 on the CPU, each position computed by the decode path."""
        pending = self._core.scheduler.logits(checked_ids(self._core.target, token_ids))
        try:
            return pending.result()
        finally:
            if not pending.done():  # the wait was interrupted, as by Ctrl-C
                self._core.scheduler.abort(pending)
