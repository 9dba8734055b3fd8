"""`kogtune bench --prompts`: decode speed on real text, with and without drafts."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from statistics import median
from typing import Any, NamedTuple

from kogtune.bench.drafts import time_drafts
from kogtune.bench.run import describe_target
from kogtune.bench.workload import Workload
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.target import Options, Target, resolve
from kogtune.engine.runtime.core import EngineCore
from kogtune.engine.runtime.reply import Reply
from kogtune.engine.runtime.request import Request, make_request
from kogtune.engine.runtime.self_check import self_checked
from kogtune.engine.runtime.stream import Stream
from kogtune.engine.sampling.params import SamplingParams
from kogtune.engine.text.tokenizer import Messages
from kogtune.engine.tuning.selection import Tunings

_LOOP_TOKENS = 8  # a reply loops if fewer than half of its runs of this many tokens are new


class _Timed(NamedTuple):
    reply: Reply
    seconds: float  # from its first token to its last


def bench_prompts(
    options: Options, store: Store, prompts: Mapping[str, str | Messages], new_tokens: int, runs: int
) -> dict[str, Any]:
    """Return the figures that `kogtune bench --prompts FILE --json` prints. The replies are greedy."""
    unloaded = resolve(options, check_memory=False)
    requests = [_request(unloaded, place, prompt, new_tokens) for place, prompt in prompts.items()]
    context = max(len(request.prompt) + request.sampler.max_tokens for request in requests)
    placed = resolve(replace(options, max_context=options.max_context or context))
    tunings = Tunings(self_checked(placed, store), store)
    target, choice = tunings.target, tunings.choose(context)
    is_real, has_drafts = not target.source.random_weights, target.placement.has_drafts
    plain = timed = _time_replies(EngineCore(target, store, may_draft=False), requests, runs)
    # Drafts would make a loop look fast, and random weights write little else.
    kept = [index for index, it in enumerate(plain) if not (is_real and is_loop(it.reply.token_ids))]
    drafts = None
    if has_drafts and is_real:
        timed = _time_replies(EngineCore(target, store), requests, runs)
        drafts = _gain([timed[index] for index in kept], [plain[index] for index in kept])
    elif has_drafts:
        drafts = time_drafts(target, choice.config, store, Workload(max(context - new_tokens, 1), new_tokens))
    return describe_target(target, choice) | {
        "config": asdict(choice.config),
        "prompts": len(requests),
        "loops": len(requests) - len(kept),
        "new_tokens": new_tokens,
        "reply_tokens": sum(len(timed[index].reply.token_ids) for index in kept),
        "tokens_per_s": _speed([timed[index] for index in kept]),
        "drafts": drafts,
    }


def is_loop(tokens: Sequence[int]) -> bool:
    runs = [tuple(tokens[start : start + _LOOP_TOKENS]) for start in range(len(tokens) - _LOOP_TOKENS + 1)]
    return 2 * len(set(runs)) < len(runs)


def _request(target: Target, place: str, prompt: str | Messages, new_tokens: int) -> Request:
    if isinstance(prompt, str) and target.tokenizer.has_chat_template:
        prompt = [{"role": "user", "content": prompt}]
    try:
        return make_request(target, prompt, new_tokens, SamplingParams(temperature=0.0), target.source.random_weights)
    except KogtuneError as error:
        raise type(error)(f"{place}: {error}") from None


def _time_replies(core: EngineCore, requests: Sequence[Request], runs: int) -> list[_Timed]:
    """Return each request's reply and its median time. A cache key of its own makes every run prefill."""
    _time_reply(core, replace(requests[0], cache_key="cold"))
    timed = []
    for index, request in enumerate(requests):
        each = [_time_reply(core, replace(request, cache_key=f"{index}.{run}")) for run in range(runs)]
        timed.append(_Timed(each[-1].reply, median(it.seconds for it in each)))
    return timed


def _time_reply(core: EngineCore, request: Request) -> _Timed:
    stream = Stream(core, request)
    times = [time.perf_counter() for _ in stream]
    return _Timed(stream.reply(), times[-1] - times[0])


def _speed(timed: Sequence[_Timed]) -> float | None:
    seconds = sum(it.seconds for it in timed)
    return sum(len(it.reply.token_ids) - 1 for it in timed) / seconds if seconds else None


def _gain(drafting: Sequence[_Timed], plain: Sequence[_Timed]) -> dict[str, Any]:
    if not (speed := _speed(drafting)) or not (plain_speed := _speed(plain)):
        return {"reason": "no reply is left to time"}
    replies = [it.reply for it in drafting]
    tokens, steps = sum(len(it.token_ids) for it in replies), sum(it.steps for it in replies)
    drafted = sum(it.drafted_tokens for it in replies)
    return {
        "plain_tokens_per_s": plain_speed,
        "speedup": speed / plain_speed,
        "tokens_per_step": tokens / steps,
        "acceptance": (tokens - steps) / drafted if drafted else None,
        "changed_replies": sum(a.token_ids != b.reply.token_ids for a, b in zip(replies, plain, strict=True)),
    }
