"""The interface that checkpoints and `shape:` models share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

from kogtune.engine.model.families import family_of
from kogtune.engine.model.settings import GENERATION_FILE, Config, Whole, count, ignoring_bad_value, typed
from kogtune.engine.model.spec import DType, ModelSpec
from kogtune.engine.model.weights import Weights
from kogtune.engine.sampling.params import SamplingParams
from kogtune.engine.structured.compiler import GrammarCompiler
from kogtune.engine.text.tokenizer import Tokenizer
from kogtune.kernels.sharding import ShardingPlan


class ModelSource(ABC):
    """Provides a model's config, tokenizer and weights. Creating one reads the config and nothing large."""

    name: str
    config: Config  # as in a Hugging Face config.json
    random_weights: bool

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.load_tokenizer()

    @cached_property
    def generation_config(self) -> Config:
        return {}

    @cached_property
    def sampling_defaults(self) -> SamplingParams:
        return SamplingParams.recommended(self.generation_config)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Return every EOS token that the tokenizer, the config, the generation config or the family names."""
        markers = map(self.tokenizer.markers.get, family_of(self.config).end_markers)
        tokens = {token for token in (self.tokenizer.end_token, *markers) if token is not None}
        for file, config in {"config.json": self.config, GENERATION_FILE: self.generation_config}.items():
            named = config.get("eos_token_id")
            for token in named if isinstance(named, list) else [named]:
                with ignoring_bad_value():
                    if token is not None:
                        tokens.add(typed({"eos_token_id": token}, "eos_token_id", Whole, "a token id", file=file))
        return frozenset(tokens)

    @cached_property
    def grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.tokenizer, count(self.config, "vocab_size"), self.end_tokens)

    def stored_dtype(self) -> DType:
        return "bfloat16"

    def mtp_problem(self) -> str | None:
        """Return why the model has no MTP head to draft with, or None if it has one."""
        return family_of(self.config).mtp_problem(self.config)

    def with_stored_formats(self, spec: ModelSpec) -> ModelSpec:
        """Return the spec with the formats of the matrices that are stored quantised."""
        return spec

    @abstractmethod
    def check(self, spec: ModelSpec) -> None:
        """Raise if the weights are incomplete, without loading them."""

    @abstractmethod
    def load_weights(self, spec: ModelSpec, sharding: ShardingPlan, devices: Sequence[str]) -> list[Weights]:
        """Load rank i's weights onto `devices[i]`, and return them in rank order."""

    @abstractmethod
    def load_tokenizer(self) -> Tokenizer: ...
