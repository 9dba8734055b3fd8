"""The public Python interface: a thin, blocking client of the scheduler."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import torch

from kogtune.db.lookup import Source
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.runtime.core import EngineCore
from kogtune.engine.runtime.gather import gather_replies
from kogtune.engine.runtime.reader import stop_strings
from kogtune.engine.runtime.reply import Reply
from kogtune.engine.runtime.request import Prompt, checked_ids, make_request, make_requests, warn_of_unused_filters
from kogtune.engine.runtime.stream import Stream
from kogtune.engine.sampling.params import SamplingParams
from kogtune.engine.structured.constraints import Constraint
from kogtune.engine.tuning.device_locks import loading

__all__ = ["Engine", "KogtuneError", "Reply", "Stream"]


class ReplyOptions(TypedDict, total=False):
    """The further keywords of `generate`, `generate_many` and `stream`. None means that one isn't given."""

    schema: Mapping[str, Any] | type | None  # a JSON schema, or a pydantic model's class, that the reply must match
    stop: str | Collection[str] | None  # the reply ends before the first of these
    continue_final_message: bool | None  # go on with the chat's last message, in place of answering it
    logprobs: int | None  # fills `Reply.logprobs`, with this many alternatives for each token
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    min_tokens: int | None
    stop_token_ids: Collection[int] | None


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
        chat_template: a Jinja file that replaces the checkpoint's own chat templates.
        speculate: how to draft tokens, which never changes a reply: "off", "ngram", "mtp" (the checkpoint's own head,
            with n-grams), "auto" (that if there is one, else "ngram"), or a smaller model with the same tokenizer.
        revision: the branch, tag or commit of a Hugging Face id. By default its main branch.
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
        chat_template: str | os.PathLike[str] | None = None,
        speculate: str | os.PathLike[str] = "off",
        revision: str | None = None,
    ) -> None:
        options = Options(
            model,
            device,
            backend,
            dtype,
            max_context,
            devices,
            max_batch=max_batch,
            quantize=quantize,
            chat_template=chat_template,
            speculate=speculate,
            revision=revision,
        )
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
        **options: Unpack[ReplyOptions],
    ) -> Reply:
        """Continue text or token ids, or answer chat messages.

        The reply ends at an end token (unless `ignore_end`), at a stop string, at `max_tokens`, or when the context is
        full. A temperature, filter or penalty of None takes its value from the checkpoint's generation config.
        `ReplyOptions` lists the other keywords.
        """
        with self.stream(
            prompt,
            max_tokens,
            temperature,
            seed,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            ignore_end=ignore_end,
            **options,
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
        **options: Unpack[ReplyOptions],
    ) -> list[Reply]:
        """Like `generate` for each prompt, with up to `max_batch` decoded together. Replies are in the prompts' order.

        Every prompt is checked before any starts. If one fails, or on Ctrl-C, the rest are cancelled.
        """
        params, stop, shaping = _read_options(options, temperature, seed, top_k, top_p, min_p)
        requests = make_requests(self._core.target, prompts, max_tokens, params, ignore_end, **shaping)
        return gather_replies(self._core, requests, stop)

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
        **options: Unpack[ReplyOptions],
    ) -> Stream:
        """Like `generate`, but return at once with a stream that yields the text as it is made."""
        params, stop, shaping = _read_options(options, temperature, seed, top_k, top_p, min_p)
        request = make_request(self._core.target, prompt, max_tokens, params, ignore_end, **shaping)
        return Stream(self._core, request, stop)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """Return the text of these tokens, including special ones. It names the alternatives in `Reply.logprobs`."""
        return self._core.target.tokenizer.spell(checked_ids(self._core.target, token_ids)) if len(token_ids) else ""

    def logits(self, token_ids: Sequence[int]) -> torch.Tensor:
        """Return `[len(token_ids), vocab]` logits in fp32 on the CPU, each position computed by the decode path."""
        pending = self._core.scheduler.logits(checked_ids(self._core.target, token_ids))
        try:
            return pending.result()
        finally:
            if not pending.done():  # the wait was interrupted, as by Ctrl-C
                self._core.scheduler.abort(pending)


def _read_options(options: ReplyOptions, *sampling: Any) -> tuple[SamplingParams, tuple[str, ...], dict[str, Any]]:
    """Return the sampling parameters, the stop strings, and the keywords for `make_request`."""
    if unknown := sorted(options.keys() - ReplyOptions.__optional_keys__):
        raise TypeError(f"got an unexpected keyword argument {unknown[0]!r}")
    rest: dict[str, Any] = dict(options)
    schema, stop = rest.pop("schema", None), stop_strings(rest.pop("stop", None))
    shaping = {
        "constraint": None if schema is None else Constraint.json_schema(schema),
        "continue_final_message": bool(rest.pop("continue_final_message", None)),
    }
    params = SamplingParams(*sampling, **rest)
    warn_of_unused_filters(params)
    return params, stop, shaping
