"""How a model is cut into lanes, and how the lanes are grouped into launches.

A *lane* owns a slice of each layer's heads and FFN, and of the vocabulary. A *shard* is the lanes of one device: they
share a launch. An ordinary model has a lane for each shard. Laneformer was trained with a number of its own.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from kogtune.kernels.dimensions import Dimensions, ceil_div

MAX_LANES = 8  # a thread holds a word from each


@dataclass(frozen=True)
class ShardingPlan:
    whole: Dimensions
    ranks: int = 1
    crowded: bool = False  # several shards are on one GPU
    rehearsed: bool = False  # only the first shard runs, and every other is taken to send what it does

    @property
    def lanes(self) -> int:
        return self.whole.delay.lanes if self.whole.delay else self.ranks

    @property
    def local_lanes(self) -> int:
        """In each shard."""
        return self.lanes // self.ranks

    @cached_property
    def lane(self) -> Dimensions:
        """One lane's share. Where the FFN or the vocabulary doesn't divide, the last lanes' rows end in zeros."""
        whole, lanes = self.whole, self.lanes
        return replace(
            whole,
            heads=whole.heads // lanes,
            kv_heads=whole.kv_heads // lanes,
            ffn=ceil_div(whole.ffn, lanes),
            vocab=ceil_div(whole.vocab, lanes),
        )

    @property
    def rank_vocab(self) -> int:
        return self.local_lanes * self.lane.vocab

    def problem(self) -> str | None:
        """Why the model can't be cut this way, or None if it can."""
        count, parts = (self.lanes, "lanes") if self.whole.delay else (self.whole.kv_heads, "KV heads")
        if self.ranks > MAX_LANES:
            return f"at most {MAX_LANES} devices can share a model, not {self.ranks}"
        if count % self.ranks:
            counts = ", ".join(str(ranks) for ranks in range(1, MAX_LANES + 1) if count % ranks == 0)
            return f"its {count} {parts} don't divide among {self.ranks} devices; use one of these counts: {counts}"
        return None
