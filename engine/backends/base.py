"""The interface that every backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import ClassVar, Generic, TypeVar

from torch import Tensor

from kogtune.db.records import Parameters
from kogtune.engine.backends.batch import BatchEntry, Draft, Lookup, StepOutput, VerifiedStep
from kogtune.engine.errors import KogtuneError
from kogtune.engine.kvcache.cache import PageTables, own_pages
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.model.spec import DType, ModelSpec
from kogtune.engine.model.weights import Weights
from kogtune.engine.parallel.placement import Placement
from kogtune.engine.sampling.processor import LogitsProcessor
from kogtune.engine.sampling.sampler import Sampler
from kogtune.probes.identity import Device

Config = TypeVar("Config")


class Backend(ABC, Generic[Config]):
    """Holds the weights and the KV pool, and decodes batches. The static methods need no loaded model.

    The caller owns the pools' pages and slots. A method that is given none takes the first ones, whatever they hold.
    """

    name: ClassVar[str]
    runs_ahead: ClassVar[bool] = False  # whether it keeps decoding before the host has read the tokens
    config_type: type[Config]
    placement: Placement
    config: Config  # the config in use, without buffer placement if that had to be turned off
    is_abandoned = False  # set by `abandon`; all work raises until the owner resets it
    is_paused = False  # set by `pause`; `run` takes only one step until the owner resets it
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
    def prefill(self, run: TokenRun) -> None:
        """Write these tokens' keys and values, and take the state through them. No other position is written."""

    @abstractmethod
    def prefill_logits(self, run: TokenRun) -> Iterator[Tensor]:
        """Like `prefill`, but also yield the tokens' logits, a few rows at a time."""

    @abstractmethod
    def replay(self, run: TokenRun) -> None:
        """Like `prefill`, but write the same bits that decoding these tokens wrote. This is much slower."""

    @abstractmethod
    def copy_page(self, source: int, target: int) -> None:
        """Copy one page of the KV pool to another."""

    @abstractmethod
    def copy_state(self, source: int, target: int) -> None:
        """Copy one slot of the state pool to another."""

    @abstractmethod
    def run(self, batch: Sequence[BatchEntry]) -> Generator[list[StepOutput], None, None]:
        """Decode up to `max_batch` sequences together, and yield each step's tokens as they are made.

        A sequence leaves after an end token or its `max_tokens`. The call ends when all have left, or earlier after
        `pause`, but it takes at least one step. Closing the generator cancels the rest.
        """

    @abstractmethod
    def verify(
        self,
        batch: Sequence[BatchEntry],
        drafts: Sequence[Draft],
        steps: int = 1,
        lookups: Sequence[Lookup] | None = None,
    ) -> Generator[VerifiedStep, None, None]:
        """Take a step that also checks each sequence's draft. The tokens and the cache are those that `run` gives.

        A backend that runs ahead goes on for up to `steps` steps, and drafts for them by `lookups`. Without those,
        only a single step may have drafts. Sequences and drafts together must fit `MAX_BATCH` rows, and a draft must
        be shorter than its `max_tokens`. The call may end after any step.
        """

    def guess(self, entry: BatchEntry, length: int) -> Draft:
        """Return the MTP head's draft for a sequence that has just taken a step, if that needs no launch."""
        return Draft()

    def pause(self) -> None:
        """Make `run` or `verify` end within a step or two, without losing a token. Any thread may call this."""
        self.is_paused = True

    def decode(self, prompt: Sequence[int], sampler: Sampler, cached: int = 0) -> Generator[int, None, None]:
        """Prefill one prompt in the first pages, of which `cached` tokens are there already, and yield its reply."""
        pages = self.own_pages(len(prompt) - 1 + sampler.max_tokens)
        self.prefill(TokenRun(prompt[cached:-1], cached, pages, next_token=prompt[-1]))
        processor = LogitsProcessor.if_needed(sampler, prompt, self.placement.spec.dims.vocab)
        with closing(self.run([BatchEntry(pages, len(prompt) - 1, prompt[-1], sampler, processor)])) as steps:
            yield from (output.token for [output] in steps)

    def own_pages(self, positions: int, sequence: int = 0) -> PageTables:
        """Return pages for a caller that has the pool to itself, and decodes sequences of `positions` positions."""
        placement = self.placement
        capacity = placement.max_batch * placement.max_context
        return own_pages(placement.cache_layout, placement.pool_pages, capacity, positions, sequence)

    def warm_up(self) -> None:
        """Do the one-time work of the first prefill of each length."""

    def abandon(self) -> None:
        """Make the work under way stop at its next step, and raise. Any thread may call this."""
        self.is_abandoned = True

    def _raise_if_abandoned(self) -> None:
        if self.is_abandoned:
            raise KogtuneError("the work was abandoned")

    @abstractmethod
    def logits(
        self,
        token_ids: Sequence[int],
        prefilled: int = 0,
        pages: PageTables | None = None,
        choices: Tensor | None = None,
        state: int = 0,
    ) -> Tensor:
        """Return fp32 logits on the CPU for each position from `prefilled` on, computed by the decode path.

        `choices` is an int64 `[layers, len(token_ids), top_k]` tensor on the CPU. Its sparse layers are filled with the
        experts that each token used, in any order. That includes the prefilled tokens.
        """
