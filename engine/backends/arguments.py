"""Builds one rank's launch arguments: its weights and cache in the kernel's format, and each batch."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kogtune.engine.backends.batch import Row
from kogtune.engine.backends.launcher import Launcher
from kogtune.engine.backends.mailbox import Mailbox, record_entries
from kogtune.engine.model.weights import Projection
from kogtune.engine.reference.rank import RankModel
from kogtune.kernels.common.arguments import (
    Batch,
    Cache,
    DeltaWeights,
    Drafts,
    Logprobs,
    Masks,
    Model,
    Processors,
    Rows,
)
from kogtune.kernels.dimensions import round_up
from kogtune.kernels.drafts import ACCEPTED_BITS, MAX_MATCH
from kogtune.kernels.paging import PAGE_SIZE
from kogtune.kernels.states import SLOT_BITS, States

_ALIGNMENT_WORDS = 4  # kernels are compiled for pointers to 16-byte boundaries


class Records(NamedTuple):
    """The tensors that a launch should fill besides its tokens."""

    logits: Tensor | None = None
    choices: Tensor | None = None  # with the logits of a model that has experts
    trace: Tensor | None = None


class RankArguments:
    """One rank's model and cache, placed where its kernel can reach them."""

    def __init__(self, launcher: Launcher, rank: RankModel, mailbox: Mailbox, batch_rows: int) -> None:
        self._launcher, self._sharding, self._batch_rows = launcher, rank.weights.sharding, batch_rows
        self._mailbox = mailbox
        cache, self.device = rank.cache, rank.cache.keys.device
        self.model = Model(*map(self._place_all, _model(rank)))
        cos, sin, places = map(self._place, (cache.cos, cache.sin, torch.tensor(cache.layout.places).int()))
        states = cache.states or States(None, None, None, None)
        self.cache = Cache(cache.keys, cache.values, cos, sin, cache.keys.shape[2] // PAGE_SIZE, places, states)
        self._step_logits, self._processed_logits = self._empty_logits(1), self._empty_logits(1)
        by_token = batch_rows, self._sharding.whole.vocab
        self._bias = launcher.empty(by_token, torch.float32, self.device)
        self._counts = launcher.empty(by_token, torch.int32, self.device)
        self._masks = launcher.empty((2, *mailbox.masks.shape), torch.int32, self.device)
        self._ends: tuple[list[frozenset[int]], Tensor] | None = None

    def _empty_logits(self, steps: int) -> Tensor:
        return self._launcher.empty((steps * self._batch_rows, self._sharding.rank_vocab), torch.float32, self.device)

    def empty_records(self, steps: int) -> Records:
        """Return room for the logits of some steps, and for the experts that they choose."""
        dims, choices = self._sharding.whole, None
        if dims.experts:
            shape = steps * self._batch_rows, dims.layers, dims.experts.top_k
            choices = self._launcher.empty(shape, torch.int32, self.device)
        return Records(self._empty_logits(steps), choices)

    def batch(self, rows: Sequence[Row], steps: int, pause: Tensor, timeout_ms: int, records: Records) -> Batch:
        mailbox, samplers = self._mailbox, [row.sampler for row in rows]
        histories, places = _histories(rows)
        settings = [_settings(row, self._sharding.whole.vocab, *place) for row, place in zip(rows, places, strict=True)]
        constrained = _mask([row.matcher is not None for row in rows])
        settings += settings[:1] * (self._batch_rows - len(rows))  # an idle row's settings are never used
        # A kernel that drafts writes its later steps' inputs among the given ones.
        given_steps = steps if len(histories) else min(max(len(row.given) for row in rows), steps)
        table_length = max(row.pages_used for row in rows)
        given, page_tables, on_device = self._place_together(
            self._given(rows, given_steps), _page_tables(rows, table_length), histories
        )
        return Batch(
            Rows(*zip(*settings, strict=True)),
            live=_mask([len(row.given) > 0 for row in rows]),
            continuing=_mask([row.behind > 0 for row in rows]),
            noisy=_mask(
                [it.sampler.temperature > 0 and not it.sampler.is_filtered and not it.processor for it in rows]
            ),
            filtered=_mask([sampler.is_filtered for sampler in samplers]),
            processors=self._processors(rows),
            # The wait for the host must end before the other CTAs' wait for this one times out.
            masks=Masks(constrained, mailbox.masks, mailbox.steps_sent, self._masks, patience_ms=timeout_ms // 2),
            logprobs=Logprobs(_mask([sampler.logprobs is not None for sampler in samplers]), mailbox.records),
            drafts=Drafts(
                _mask([row.is_draft for row in rows]),
                on_device,
                mailbox.drafts,
                mailbox.times_ns,
                depth=mtp_depth(rows),
                sampled=_mask([sampler.temperature > 0 for sampler in samplers]),
            ),
            ends=self._end_masks([sampler.end_tokens for sampler in samplers]),
            given=given,
            given_steps=given_steps,
            page_tables=page_tables,
            table_length=table_length,
            state_slots=sum(row.state << SLOT_BITS * index for index, row in enumerate(rows)),
            chosen=mailbox.chosen,
            pause=pause,
            logits=self._step_logits if records.logits is None else records.logits,
            keep_logits=int(records.logits is not None),
            choices=records.choices,
            trace=records.trace,
            steps=steps,
        )

    @torch.inference_mode()  # in which tensors can be written, whichever mode made them
    def _processors(self, rows: Sequence[Row]) -> Processors:
        """Copy each sequence's bias and counts to the device, at its first row."""
        for index, row in enumerate(rows):
            if row.processor and row.sampler.logit_bias and not row.is_draft:
                self._bias[index].copy_(torch.from_numpy(row.processor.bias))
            if row.processor and row.sampler.is_penalised and not row.is_draft:
                self._counts[index].copy_(torch.from_numpy(row.processor.counts))
        biased = _mask([bool(row.processor and row.sampler.logit_bias) for row in rows])
        penalised = _mask([bool(row.processor and row.sampler.is_penalised) for row in rows])
        processed = _mask([row.processor is not None for row in rows])
        return Processors(processed, biased, penalised, self._bias, self._counts, self._processed_logits)

    def _given(self, rows: Sequence[Row], steps: int) -> NDArray[np.int32]:
        given = np.full((steps + 1, self._batch_rows), -1, np.int32)
        for index, row in enumerate(rows):
            given[: min(len(row.given), steps), index] = row.given[:steps]
            if row.next_token is not None:
                given.flat[(len(row.given) - 1) * self._batch_rows + index + 1] = row.next_token
        return given

    def _place_together(self, *tables: NDArray[np.int32]) -> list[Tensor]:
        """Place several tables on the device in one copy."""
        starts = list(accumulate((round_up(table.size, _ALIGNMENT_WORDS) for table in tables), initial=0))
        joined = np.empty(starts[-1] + 1, np.int32)  # an empty table still needs an address
        for table, start in zip(tables, starts, strict=False):
            joined[start : start + table.size] = table.ravel()
        placed = self._place(torch.from_numpy(joined))
        return [placed[start:] for start in starts[:-1]]

    def _end_masks(self, end_tokens: list[frozenset[int]]) -> Tensor:
        """Return `Batch.ends`. The last table is kept, as the next launch mostly has the same."""
        if not self._ends or self._ends[0] != end_tokens:
            masks = np.zeros(self._sharding.whole.vocab, np.uint8)
            for row, tokens in enumerate(end_tokens):
                masks[list(tokens)] |= 1 << row
            self._ends = end_tokens, self._place(torch.from_numpy(masks.view(np.int8)))
        return self._ends[1]

    def _place_all(self, field: Any) -> Any:
        """Place every tensor in a field of `Model`, which may also be a tuple, a number or None."""
        if isinstance(field, tuple):
            return tuple(map(self._place_all, field))
        return self._place(field) if isinstance(field, Tensor) else field

    def _place(self, tensor: Tensor) -> Tensor:
        return self._launcher.place(tensor, self.device)


def mtp_depth(rows: Sequence[Row]) -> int:
    return max((row.lookup.mtp_depth for row in rows if row.lookup), default=0)


def _page_tables(rows: Sequence[Row], length: int) -> NDArray[np.int32]:
    tables = np.zeros((len(rows), len(rows[0].pages), length), np.int32)
    for index, row in enumerate(rows):
        if row.is_draft:
            tables[index] = tables[index - 1]
        else:
            tables[index, :, : row.pages_used] = [table[: row.pages_used] for table in row.pages]
    return tables


def _histories(rows: Sequence[Row]) -> tuple[NDArray[np.int32], list[tuple[int, int]]]:
    """Return `Drafts.histories`, and for each row the number and the offset of its sequence's history.

    Histories are numbered from 1. A row that has none gets (0, 0).
    """
    parts, places, start = [np.empty(0, np.int32)], [], 0
    for row in rows:
        if row.lookup and not row.is_draft:
            start = sum(map(len, parts)) + MAX_MATCH.value  # no token matches the padding before it
            parts.append(history := np.full(MAX_MATCH.value + row.last_position + 1, -1, np.int32))
            history[MAX_MATCH.value :][: row.start + 1] = row.lookup.history
        places.append((len(parts) - 1, start) if row.lookup else (0, 0))
    return np.concatenate(parts), places


def _settings(row: Row, vocab: int, drafting: int, history: int) -> Rows:
    sampler = row.sampler
    return Rows(
        row.start,
        row.stride,
        row.behind,
        last_position=row.last_position,
        temperature=sampler.temperature,
        seed=sampler.seed,
        top_k=min(sampler.top_k or vocab, vocab),
        top_p=sampler.top_p,
        min_p_gap=sampler.min_p_gap,
        presence_penalty=sampler.presence_penalty,
        frequency_penalty=sampler.frequency_penalty,
        repetition_penalty=sampler.repetition_penalty,
        min_position=row.start - row.behind + row.processor.min_steps if row.processor else 0,
        logprob_entries=record_entries(row),
        accepted_shift=drafting * ACCEPTED_BITS.value,
        history=history,
        least_match=row.lookup.least_matches[row.behind - 1] if row.lookup and row.is_draft else 0,
    )


def _mask(flags: Sequence[bool]) -> int:
    return sum(flag << row for row, flag in enumerate(flags))


def _model(rank: RankModel) -> Model:
    weights = rank.weights
    stacks, scales, orders = zip(*map(_matrix_tensors, weights.projections), strict=True)
    norm_weights = (weights.linears[norm].norm_weight for norm in weights.sharding.lane.norms)
    return Model(
        weights=stacks,
        scales=scales,
        orders=orders,
        embedding=weights.embedding,
        norm_weights=torch.stack([it for it in norm_weights if it is not None]),
        qk_norm_weight=weights.qk_norm_weight,
        biases=tuple(projection.bias for projection in weights.projections),
        windows=torch.tensor(weights.sharding.whole.attention_windows, dtype=torch.int32),
        norm_eps=rank.norm_eps,
        deltanet=weights.deltanet or DeltaWeights(None, None, None, None),
        vectors=weights.vectors,
    )


def _matrix_tensors(projection: Projection) -> tuple[Tensor | None, ...]:
    """Return a matrix's weights, scales and column order."""
    stack = projection.stack
    return (stack, None, None) if isinstance(stack, Tensor) else (stack.words, stack.scales, stack.order)
