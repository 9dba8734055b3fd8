"""The sampling parameters of a request, and a checkpoint's defaults for them."""

import logging
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Self

from kogtune.engine.errors import KogtuneError
from kogtune.engine.model.settings import GENERATION_FILE, Config, Number, Whole, flag, ignoring_bad_value, typed
from kogtune.engine.sampling.sampler import Sampler
from kogtune.kernels.sampling import MAX_LOGPROBS

log = logging.getLogger("kogtune")

_RANGES = {
    "temperature": (0, 1000),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.001, 1000),
}
_WHOLE_RANGES = {"min_tokens": (0, 2**31 - 1), "logprobs": (0, MAX_LOGPROBS), "prompt_logprobs": (0, MAX_LOGPROBS)}
_MAX_BIAS = 100
_MIN_TEMPERATURE = 1e-6  # below this, decoding is greedy
_RECOMMENDED: dict[str, Any] = dict.fromkeys(_RANGES, Number) | {"top_k": Whole}
# Settings of a generation config that aren't implemented, each with the value at which it has no effect.
_UNIMPLEMENTED = {"no_repeat_ngram_size": 0, "typical_p": 1, "num_beams": 1}


@dataclass(frozen=True)
class SamplingParams:
    """Validated sampling parameters. A field that is None takes its default in `sampler`."""

    temperature: float | None = None
    seed: int | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    min_tokens: int | None = None
    stop_token_ids: Collection[int] | None = None
    logprobs: int | None = None  # how many alternatives each token comes with
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        for name, (lowest, highest) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not _is_between(value, Real, lowest, highest):
                raise KogtuneError(f"{name} must be from {lowest} to {highest}, not {value!r}")
        for name, (lowest, highest) in _WHOLE_RANGES.items():
            if (value := getattr(self, name)) is not None and not _is_between(value, Integral, lowest, highest):
                raise KogtuneError(f"{name} must be a whole number from {lowest} to {highest:,}, not {value!r}")
        if self.logit_bias is not None and not _is_bias(self.logit_bias):
            raise KogtuneError(f"logit_bias must map token ids to numbers from -{_MAX_BIAS} to {_MAX_BIAS}")
        if self.stop_token_ids is not None:
            if not _are_ids(self.stop_token_ids):
                raise KogtuneError("stop_token_ids must be a list of token ids")
            # A numpy array's truth doesn't say whether it is empty.
            object.__setattr__(self, "stop_token_ids", tuple(map(int, self.stop_token_ids)))
        if self.seed is not None and not isinstance(self.seed, Integral):
            raise KogtuneError(f"seed must be a whole number, not {self.seed!r}")
        if self.top_k is not None and not (isinstance(self.top_k, Integral) and self.top_k >= -1):
            raise KogtuneError(f"top_k must be a whole number, or 0 or -1 for no limit, not {self.top_k!r}")

    @classmethod
    def recommended(cls, config: Config) -> Self:
        """Read the defaults in a generation config. As in transformers, its temperature needs `do_sample`."""
        params, samples = cls(temperature=1.0), False
        for name, kind in _RECOMMENDED.items():
            with ignoring_bad_value():
                if (value := typed(config, name, kind | None, "a number", file=GENERATION_FILE)) is not None:
                    params = replace(params, **{name: value})
        for name, neutral in _UNIMPLEMENTED.items():
            with ignoring_bad_value():
                if typed(config, name, Number, "a number", neutral, GENERATION_FILE) != neutral:
                    log.warning("Ignoring %s in %s, as it isn't implemented.", name, GENERATION_FILE)
        with ignoring_bad_value():
            samples = flag(config, "do_sample", False, GENERATION_FILE)
        return params if samples else replace(params, temperature=0.0)

    @property
    def has_filter(self) -> bool:
        return (self.top_k or 0) > 0 or self.top_p not in (None, 1) or bool(self.min_p)

    def check_fit(self, vocab: int, max_tokens: int | None) -> None:
        """Raise if these parameters don't suit the model's vocabulary or the reply's length."""
        for name in ("logit_bias", "stop_token_ids"):
            if (
                stray := next((token for token in getattr(self, name) or () if not 0 <= token < vocab), None)
            ) is not None:
                raise KogtuneError(f"{name}: token id {stray} is outside the vocabulary of {vocab:,}")
        if max_tokens and (self.min_tokens or 0) > max_tokens:
            raise KogtuneError(f"min_tokens ({self.min_tokens:,}) is more than max_tokens ({max_tokens:,})")

    def sampler(self, defaults: Self, max_tokens: int, end_tokens: frozenset[int]) -> Sampler:
        """Return the `Sampler` for one request, with unset fields taken from `defaults`. No seed means a random one."""
        chosen = replace(defaults, **{name: value for name, value in vars(self).items() if value is not None})
        implied = self.temperature is None and self.has_filter  # a filter with no temperature implies sampling
        temperature = float(chosen.temperature or (1 if implied else 0))
        return Sampler(
            max_tokens,
            temperature if temperature >= _MIN_TEMPERATURE else 0.0,
            secrets.randbits(64) if chosen.seed is None else int(chosen.seed) % 2**64,
            end_tokens.union(self.stop_token_ids or ()),
            top_k=max(int(chosen.top_k or 0), 0),
            top_p=1.0 if chosen.top_p is None else float(chosen.top_p),
            min_p=float(chosen.min_p or 0),
            presence_penalty=float(chosen.presence_penalty or 0),
            frequency_penalty=float(chosen.frequency_penalty or 0),
            repetition_penalty=float(chosen.repetition_penalty or 1),
            logit_bias=tuple((int(token), float(bias)) for token, bias in (self.logit_bias or {}).items() if bias),
            min_tokens=int(self.min_tokens or 0),
            logprobs=None if self.logprobs is None or self.logprobs is False else int(self.logprobs),
            prompt_logprobs=None if self.prompt_logprobs is None else int(self.prompt_logprobs),
        )


def _is_between(value: Any, kind: type, lowest: float, highest: float) -> bool:
    return bool(isinstance(value, kind) and lowest <= value <= highest)  # type: ignore[operator]


def _are_ids(tokens: object) -> bool:
    is_list = isinstance(tokens, Collection) and not isinstance(tokens, str | bytes)
    return is_list and all(isinstance(token, Integral) for token in tokens)  # type: ignore[attr-defined]


def _is_bias(bias: object) -> bool:
    if not isinstance(bias, Mapping) or not _are_ids(bias):
        return False
    return all(_is_between(value, Real, -_MAX_BIAS, _MAX_BIAS) for value in bias.values())
