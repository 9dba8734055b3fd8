"""Where a model comes from: a checkpoint, or a shape."""

from abc import ABC, abstractmethod

from kogtune.engine.families import Config
from kogtune.engine.spec import ModelSpec
from kogtune.engine.text import Tokenizer
from kogtune.engine.weights import Weights


class ModelSource(ABC):
    """Opening a source reads its config and nothing large."""

    name: str
    config: Config  # in transformers' spelling
    random_weights: bool

    @abstractmethod
    def check(self, spec: ModelSpec) -> None:
        """Raise if the weights are incomplete, without loading them."""

    @abstractmethod
    def load_weights(self, spec: ModelSpec, device: str) -> Weights: ...

    @abstractmethod
    def load_tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def end_tokens(self) -> frozenset[int]: ...
