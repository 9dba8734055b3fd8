"""What every backend provides."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from typing import ClassVar, Generic, TypeVar

from torch import Tensor

from kogtune.db.records import Parameters
from kogtune.engine.model.spec import DType, ModelSpec
from kogtune.engine.model.weights import Weights
from kogtune.engine.parallel.placement import Placement
from kogtune.engine.sampling.sampler import Sampler
from kogtune.probes.identity import Device

Config = TypeVar("Config")


class Backend(ABC, Generic[Config]):
    """Holds the weights and the cache, and serves one request at a time."""

    name: ClassVar[str]
    runs_ahead: ClassVar[bool] = False  # it makes tokens whether or not they are read
    config_type: type[Config]
    config: Config  # in use: the last one given, less any placement that had to be turned off
    cache_epoch = 0  # goes up whenever a new config replaces the KV cache with an empty one
    mapping_ms = 0.0  # spent so far on finding which memory is near which chiplet

    @staticmethod
    @abstractmethod
    def version() -> str:
        """Changes whenever a tuning may have gone stale."""

    @classmethod
    @abstractmethod
    def unsupported(cls, placement: Placement) -> str | None:
        """Why no config can run this model here, or None if one can."""

    @staticmethod
    @abstractmethod
    def default_config(placement: Placement) -> Config: ...

    @staticmethod
    @abstractmethod
    def problem(config: Config, placement: Placement) -> str | None:
        """Why this config can't run here, or None if it can."""

    @staticmethod
    def within_limits(config: Config) -> tuple[Config, str | None]:
        """Return a stored config as this process's environment lets it run, and what that changed, if anything."""
        return config, None

    @staticmethod
    def compute_dtype(config: Config, spec: ModelSpec) -> DType:
        """What the weights and the cache are held in."""
        return spec.dtype

    @staticmethod
    def copied_bytes(spec: ModelSpec, device: Device) -> int:
        """Memory for weights that any config holds more than once."""
        return 0

    @classmethod
    def objection(cls, parameters: Parameters, placement: Placement) -> str | None:
        """As `problem`, for a config as it is stored."""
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
        """`weights` has a shard for each of the placement's devices."""

    @abstractmethod
    def configure(self, config: Config) -> None:
        """Use this config from the next request on, compiling it if need be."""

    @abstractmethod
    def prefill(self, token_ids: Sequence[int], start: int = 0) -> None:
        """The cache must hold every position before `start`. What it has past these tokens is spoiled."""

    @abstractmethod
    def decode(self, prompt: Sequence[int], sampler: Sampler, cached: int = 0) -> Generator[int, None, None]:
        """The reply's tokens as they are made, an end token included. Closing the generator cancels.

        The cache already holds the prompt's `cached` first tokens, which are not all of them.
        """

    def warm_up(self) -> None:
        """Do whatever is slow about the first prefill of each length. This spoils the cache."""

    def abandon(self) -> None:
        """Stop the work under way as soon as possible, and make it raise. Another thread calls this at shutdown."""

    @abstractmethod
    def logits(self, token_ids: Sequence[int], prefilled: int = 0) -> Tensor:
        """fp32 logits on the CPU, through the decode path, for each position after the `prefilled` first."""
