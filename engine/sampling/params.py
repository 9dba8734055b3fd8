"""The sampling parameters of a request, and a checkpoint's defaults for them."""

import logging
import secrets
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Self

from kogtune.engine.errors import KogtuneError
from kogtune.engine.model.settings import GENERATION_FILE, Config, Number, Whole, flag, ignoring_bad_value, typed
from kogtune.engine.sampling.sampler import Sampler

log = logging.getLogger("kogtune")

_HIGHEST = {"temperature": 1000, "top_p": 1, "min_p": 1}
_MIN_TEMPERATURE = 1e-6  # below this, decoding is greedy
_RECOMMENDED: dict[str, Any] = {"temperature": Number, "top_k": Whole, "top_p": Number, "min_p": Number}
# Settings of a generation config that aren't implemented, each with the value at which it has no effect.
_UNIMPLEMENTED = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "typical_p": 1, "num_beams": 1}


@dataclass(frozen=True)
class SamplingParams:
    """Validated sampling parameters. A field that is None takes its default in `sampler`."""

    temperature: float | None = None
    seed: int | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None

    def __post_init__(self) -> None:
        for name, highest in _HIGHEST.items():
            is_number = isinstance(value := getattr(self, name), Real)
            if value is not None and not (is_number and 0 <= value <= highest):
                raise KogtuneError(f"{name} must be from 0 to {highest}, not {value!r}")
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

    def sampler(self, defaults: Self, max_tokens: int, end_tokens: frozenset[int]) -> Sampler:
        """Return the `Sampler` for one request, with unset fields taken from `defaults`. No seed means a random one."""
        chosen = replace(defaults, **{name: value for name, value in vars(self).items() if value is not None})
        implied = self.temperature is None and self.has_filter  # a filter with no temperature implies sampling
        temperature = float(chosen.temperature or (1 if implied else 0))
        return Sampler(
            max_tokens,
            temperature if temperature >= _MIN_TEMPERATURE else 0.0,
            secrets.randbits(64) if chosen.seed is None else int(chosen.seed) % 2**64,
            end_tokens,
            top_k=max(int(chosen.top_k or 0), 0),
            top_p=1.0 if chosen.top_p is None else float(chosen.top_p),
            min_p=float(chosen.min_p or 0),
        )
