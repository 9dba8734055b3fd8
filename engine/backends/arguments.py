"""Builds one rank's launch arguments: its weights and cache in the kernel's format, and each request."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kogtune.engine.backends.launcher import Launcher
from kogtune.engine.reference.rank import RankModel
from kogtune.engine.sampling.sampler import Sampler
from kogtune.kernels.common.arguments import Cache, Model, Request


class Records(NamedTuple):
    """The tensors that a launch should fill besides its tokens."""

    logits: Tensor | None = None
    trace: Tensor | None = None


class RankArguments:
    """One rank's model and cache, placed where its kernel can reach them."""

    def __init__(self, launcher: Launcher, rank: RankModel) -> None:
        self._launcher, self._sharding, cache = launcher, rank.weights.sharding, rank.cache
        self.device = cache.keys.device
        self.model = Model(*map(self._place_all, _model(rank)))
        self.cache = Cache(cache.keys, cache.values, self._place(cache.cos), self._place(cache.sin), len(cache.cos))
        self._step_logits = self.empty_logits(1)  # the sampling filters read the logits from here

    def empty_logits(self, steps: int) -> Tensor:
        return self._launcher.empty((steps, self._sharding.rank_vocab), torch.float32, self.device)

    def request(
        self,
        given: Sequence[int],
        start: int,
        sampler: Sampler,
        chosen: Tensor,
        cancel: Tensor,
        records: Records,
    ) -> Request:
        vocab = self._sharding.whole.vocab
        is_end = torch.zeros(vocab, dtype=torch.int8)
        is_end[list(sampler.end_tokens)] = 1
        return Request(
            start=start,
            steps=sampler.max_tokens,
            given=self._place(torch.tensor(given, dtype=torch.int32)),
            given_count=len(given),
            is_end=self._place(is_end),
            temperature=sampler.temperature,
            seed=sampler.seed,
            filtered=int(sampler.is_filtered),
            top_k=min(sampler.top_k or vocab, vocab),
            top_p=sampler.top_p,
            min_p_gap=sampler.min_p_gap,
            chosen=chosen,
            cancel=cancel,
            logits=self._step_logits if records.logits is None else records.logits,
            keep_logits=int(records.logits is not None),
            trace=records.trace,
        )

    def _place_all(self, field: Any) -> Any:
        """Place every tensor in a field of `Model`, which may also be a tuple, a number or None."""
        if isinstance(field, tuple):
            return tuple(map(self._place_all, field))
        return self._place(field) if isinstance(field, Tensor) else field

    def _place(self, tensor: Tensor) -> Tensor:
        return self._launcher.place(tensor, self.device)


def _model(rank: RankModel) -> Model:
    weights = rank.weights
    projections = weights.projections.values()
    return Model(
        weights=tuple(projection.padded for projection in projections),
        embedding=weights.embedding,
        norm_weights=tuple(projection.norm_weight for projection in projections),
        qk_norm_weight=weights.qk_norm_weight,
        biases=tuple(projection.bias for projection in projections),
        windows=torch.tensor(weights.sharding.whole.windows, dtype=torch.int32),
        norm_eps=rank.norm_eps,
    )
