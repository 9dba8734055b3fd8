"""The interface that every drafter implements, and what speculation keeps for each request."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from kogtune.engine.backends.batch import BatchEntry, Draft
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.speculation.lengths import Acceptance


@dataclass(eq=False)
class DraftState:
    tokens: "array[int]"  # the prompt, then the reply
    acceptance: Acceptance
    mtp_acceptance: Acceptance  # of the MTP head's drafts, which `acceptance` leaves out
    computed: int = 0  # how many of the tokens a drafter with a KV cache has in it
    has_replied: bool = False


class DraftRequest(NamedTuple):
    entry: BatchEntry
    state: DraftState
    length: int  # the most tokens to draft; at least 1


class Drafter(ABC):
    """Guesses how sequences go on. A wrong guess costs only time.

    A drafter with a KV cache keeps it in pages with the same numbers as the model's, so that one prefix cache serves
    both. The other drafters need only the abstract methods.
    """

    runs_in_kernel: ClassVar[bool] = False  # whether a monokernel can make these drafts by itself, by n-grams

    @abstractmethod
    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        """Return a draft for each request, to follow its last token."""

    @abstractmethod
    def prior(self, evidence: int) -> float:
        """Return how often a drafted token is usually right, after `evidence` tokens that matched or were accepted."""

    def configure(self, context: int) -> bool:
        """Get ready for a request of this length, and return whether that has emptied the drafter's KV cache."""
        return False

    def prefill(self, run: TokenRun) -> None:  # noqa: B027
        """Take in tokens that the model has in its pages, as `Backend.prefill` does."""

    def copy_page(self, source: int, target: int) -> None:  # noqa: B027
        """Follow the model's copy of a page."""

    def warm_up(self) -> None:  # noqa: B027
        """Do the one-time work of a first request."""
