"""Cuts a model into lanes, and groups the lanes into ranks.

A lane is a group of CTAs that owns a slice of each layer's heads and FFN, and of the vocabulary. It is not a warp's
lane. A rank is the lanes of one device, which share a launch. An ordinary model has one lane for each rank, as in
tensor parallelism. Laneformer has the number of lanes that it was trained with.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from kogtune.kernels.attention import Attention
from kogtune.kernels.dimensions import Dimensions, ceil_div

MAX_LANES = 8  # one thread holds a word from every lane


@dataclass(frozen=True)
class ShardingPlan:
    """How the `whole` model is divided among ranks and lanes."""

    whole: Dimensions
    ranks: int = 1
    crowded: bool = False  # whether several ranks share a GPU
    rehearsed: bool = False  # whether only rank 0 runs, with every other rank taken to send the same words

    @property
    def lanes(self) -> int:
        return self.whole.delay.lanes if self.whole.delay else self.ranks

    @property
    def local_lanes(self) -> int:
        """The number of lanes in each rank."""
        return self.lanes // self.ranks

    def kv_copies(self, attention: Attention) -> int:
        """Return how many adjacent ranks hold each KV head. It is over 1 only if there are more ranks than those."""
        return ceil_div(self.ranks, attention.kv_heads)

    @cached_property
    def lane(self) -> Dimensions:
        """The dimensions of one lane's share. If the FFN or the vocabulary doesn't divide, it is padded with zeros."""
        whole, lanes, experts, net = self.whole, self.lanes, self.whole.experts, self.whole.deltanet
        if experts:
            experts = replace(experts, ffn=ceil_div(experts.ffn, lanes), shared_ffn=ceil_div(experts.shared_ffn, lanes))
        own = whole.global_heads
        lane = replace(
            whole,
            global_heads=own and replace(own, kv_heads=ceil_div(own.kv_heads, lanes)),
            heads=whole.heads // lanes,
            kv_heads=ceil_div(whole.kv_heads, lanes),
            ffn=ceil_div(whole.ffn, lanes),
            vocab=ceil_div(whole.vocab, lanes),
            experts=experts,
            deltanet=net and replace(net, key_heads=net.key_heads // lanes, value_heads=net.value_heads // lanes),
        )
        if whole.delay:  # each lane's matrices are stored, and quantised, on their own
            return lane
        widths = {one.name: (one.width, cut.width) for one, cut in zip(whole.matrices, lane.matrices, strict=True)}
        return replace(lane, packed=tuple(replace(it, format=it.format.cut(*widths[it.matrix])) for it in whole.packed))

    @property
    def rank_vocab(self) -> int:
        return self.local_lanes * self.lane.vocab

    def problem(self) -> str | None:
        """Return why the model can't be cut this way, or None if it can."""
        if self.ranks > MAX_LANES:
            return f"at most {MAX_LANES} devices can share a model, not {self.ranks}"
        if not self._divides_among(self.ranks):
            whole, kv_heads = self.whole, " or ".join(str(it.kv_heads) for it in self.whole.attentions)
            parts = f"{self.lanes} lanes" if whole.delay else f"{whole.heads} query heads and {kv_heads} KV heads"
            parts += f", and its {whole.deltanet.key_heads} DeltaNet key heads," if whole.deltanet else ""
            counts = ", ".join(str(ranks) for ranks in range(1, MAX_LANES + 1) if self._divides_among(ranks))
            return f"its {parts} don't divide among {self.ranks} devices; use one of these counts: {counts}"
        return None

    def _divides_among(self, ranks: int) -> bool:
        """Return whether each rank would get whole KV heads, or an equal share of one KV head's query heads."""
        whole = self.whole
        if whole.delay:
            return self.lanes % ranks == 0
        if whole.deltanet and whole.deltanet.key_heads % ranks:
            return False
        return all(
            it.kv_heads % ranks == 0 or (ranks % it.kv_heads == 0 and it.heads % ranks == 0) for it in whole.attentions
        )
