"""Drafts with a smaller model, on a backend of its own."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import takewhile
from typing import Any

from kogtune.engine.backends.base import Backend
from kogtune.engine.backends.batch import BatchEntry, Draft
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.speculation.drafter import Drafter, DraftRequest
from kogtune.engine.tuning.live_config import LiveConfig


class ModelDrafter(Drafter):
    """It samples with the request's own seed and filters, so that it adds the same noise as the model will."""

    def __init__(self, backend: Backend[Any], config: LiveConfig, tables: Sequence[int], model_vocab: int) -> None:
        """`tables` says which of the model's page tables each of the draft model's follows."""
        self._backend, self._config, self._tables, self._model_vocab = backend, config, tables, model_vocab

    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        entries = [self._entry(request) for request in requests]
        made: list[list[int]] = [[] for _ in entries]
        with closing(self._backend.run(entries)) as steps:
            for output in (output for outputs in steps for output in outputs):
                made[output.entry].append(output.token)
        drafts = []
        for (entry, state, count), tokens in zip(requests, made, strict=True):
            drafts.append(Draft(list(takewhile(lambda token: token < self._model_vocab, tokens[-count:]))))
            state.computed = entry.position + count
        return drafts

    def prior(self, evidence: int) -> float:
        return 0.7

    def configure(self, context: int) -> bool:
        epoch = self._backend.cache_epoch
        self._config.apply(context)
        return self._backend.cache_epoch != epoch

    def prefill(self, run: TokenRun) -> None:
        pages = run.pages and [run.pages[table] for table in self._tables]
        self._backend.prefill(TokenRun(self._embeddable(run.token_ids), run.start, pages))

    def copy_page(self, source: int, target: int) -> None:
        self._backend.copy_page(source, target)

    def warm_up(self) -> None:
        self._backend.warm_up()

    def _entry(self, request: DraftRequest) -> BatchEntry:
        """Return the entry that drafts for a request. After a wholly accepted draft, it starts one token behind."""
        entry, state, count = request
        if state.computed < entry.position - 1:
            self.prefill(TokenRun(state.tokens[state.computed : entry.position], state.computed, entry.pages))
            state.computed = entry.position
        token, *known = self._embeddable(state.tokens[state.computed :])
        sampler = replace(entry.sampler, max_tokens=len(known) + count, end_tokens=frozenset(), logprobs=None)
        return BatchEntry([entry.pages[table] for table in self._tables], state.computed, token, sampler, known=known)

    def _embeddable(self, token_ids: Sequence[int]) -> list[int]:
        """Replace the ids that only the model has. Models pad one tokenizer's vocabulary to different sizes."""
        vocab = self._backend.placement.spec.dims.vocab
        return [token if token < vocab else 0 for token in token_ids]
