"""The interface that every backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from typing import ClassVar, Generic, TypeVar

from torch import Tensor

from kogtune.db.records import Parameters
from kogtune.engine.errors import KogtuneError
from kogtune.engine.model.spec import DType, ModelSpec
from kogtune.engine.model.weights import Weights
from kogtune.engine.parallel.placement import Placement
from kogtune.engine.sampling.sampler import Sampler
from kogtune.probes.identity import Device

Config = TypeVar("Config")


class Backend(ABC, Generic[Config]):
    """Holds the weights and the KV cache, and runs one request at a time. The static methods need no loaded model."""

    name: ClassVar[str]
    runs_ahead: ClassVar[bool] = False  # whether it keeps decoding before the host has read the tokens
    config_type: type[Config]
    config: Config  # the config in use, without buffer placement if that had to be turned off
    is_abandoned = False  # set by `abandon`; all work raises until the owner resets it
    cache_epoch = 0  # goes up whenever a new config replaces the KV cache with an empty one
    mapping_ms = 0.0  # time spent so far on mapping memory pages to chiplets

    @staticmethod
    @abstractmethod
    def version() -> str:
        """Return the kernel version in this backend's tuning keys. It changes whenever the backend's code does."""

    @classmethod
    @abstractmethod
    def unsupported(cls, placement: Placement) -> str | None:
        """Return why no config can run this model on these devices, or None if one can."""

    @staticmethod
    @abstractmethod
    def default_config(placement: Placement) -> Config: ...

    @staticmethod
    @abstractmethod
    def problem(config: Config, placement: Placement) -> str | None:
        """Return why this config can't run here, or None if it can."""

    @staticmethod
    def within_limits(config: Config) -> tuple[Config, str | None]:
        """Clamp a stored config to this process's environment. Return it, and a note of any change."""
        return config, None

    @staticmethod
    def compute_dtype(config: Config, spec: ModelSpec) -> DType:
        """Return the dtype of the weights and the KV cache under this config."""
        return spec.dtype

    @staticmethod
    def copied_bytes(spec: ModelSpec, device: Device) -> int:
        """Return the bytes of weights that this backend holds twice."""
        return 0

    @classmethod
    def objection(cls, parameters: Parameters, placement: Placement) -> str | None:
        """Like `problem`, but for a config's parameters as the store holds them."""
        try:
            config = cls.config_type(**parameters)
        except TypeError:
            return "it has another version's parameters"
        return cls.problem(config, placement)

    @classmethod
    def is_legal(cls, parameters: Parameters, placement: Placement) -> bool:
        return cls.objection(parameters, placement) is None

    @abstractmethod
    def __init__(self, placement: Placement, weights: Sequence[Weights]) -> None:
        """`weights` has one rank's weights for each of the placement's devices."""

    @abstractmethod
    def configure(self, config: Config) -> None:
        """Use this config from the next request on, compiling it if need be."""

    @abstractmethod
    def prefill(self, token_ids: Sequence[int], start: int = 0) -> None:
        """Write these tokens' keys and values to the cache, from position `start`.

        The cache must hold every earlier position. Its entries after these tokens may be overwritten.
        """

    @abstractmethod
    def decode(self, prompt: Sequence[int], sampler: Sampler, cached: int = 0) -> Generator[int, None, None]:
        """Yield the reply's tokens as they are made, including an end token. Closing the generator cancels the rest.

        The cache must already hold the first `cached` tokens of the prompt, which are fewer than all of them.
        """

    def warm_up(self) -> None:
        """Do the one-time work of the first prefill of each length. This overwrites the KV cache."""

    def abandon(self) -> None:
        """Make the work under way stop at its next step, and raise. Any thread may call this."""
        self.is_abandoned = True

    def _raise_if_abandoned(self) -> None:
        if self.is_abandoned:
            raise KogtuneError("the work was abandoned")

    @abstractmethod
    def logits(self, token_ids: Sequence[int], prefilled: int = 0) -> Tensor:
        """Return fp32 logits on the CPU for each position from `prefilled` on, computed by the decode path."""
