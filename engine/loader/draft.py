"""Reads the `speculate` option, and checks that a draft model suits the model that it is to draft for."""

import os
from dataclasses import dataclass

from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.source import ModelSource
from kogtune.engine.model.spec import ModelSpec
from kogtune.engine.text.tokenizer import NoTokenizer
from kogtune.kernels.paging import CacheLayout

OFF, AUTO, NGRAM, MTP = "off", "auto", "ngram", "mtp"
CHOICES = f"{OFF}, {AUTO}, {NGRAM}, {MTP} or a draft model"


@dataclass(frozen=True)
class DraftModel:
    source: ModelSource
    spec: ModelSpec
    tables: tuple[int, ...]  # for each of its page tables, the model's table whose pages it uses


def draft_model_name(speculate: object) -> str | None:
    """Return the draft model that the option names, or None if it names a method that needs none."""
    if not isinstance(speculate, str | os.PathLike) or not speculate:
        raise KogtuneError(f"speculate must be {CHOICES}, not {speculate!r}")
    return None if speculate in (OFF, AUTO, NGRAM, MTP) else str(os.fspath(speculate))


def uses_mtp(speculate: object, source: ModelSource) -> bool:
    """Return whether the model's MTP head is to draft. Raise if it was asked for by name and can't."""
    if speculate not in (AUTO, MTP):
        return False
    if (problem := source.mtp_problem()) and speculate == MTP:
        raise KogtuneError(f"{source.name} has no MTP head, as {problem}; speculate with {NGRAM} or a draft model")
    return problem is None


def pair(source: ModelSource, spec: ModelSpec, draft_source: ModelSource, draft_spec: ModelSpec) -> DraftModel:
    """Return the draft model, or raise if it can't draft for this model."""
    refusal = f"{draft_source.name} can't draft for {source.name}"
    if draft_spec.dims.deltanet:
        raise KogtuneError(f"{refusal}, because its DeltaNet state can't go back over several steps; use {MTP}")
    if difference := _tokenizer_difference(source, spec.dims.vocab, draft_source, draft_spec.dims.vocab):
        raise KogtuneError(f"{refusal}, because its tokenizer differs: {difference}")
    unused, tables = dict(enumerate(CacheLayout(spec.dims.attention_windows).table_windows)), []
    for window in CacheLayout(draft_spec.dims.attention_windows).table_windows:
        # A table with a sliding window gives its old pages back.
        table = next((table for table, held in unused.items() if not held or 0 < window <= held), None)
        if table is None:
            raise KogtuneError(f"{refusal}, because it attends to positions that the model's sliding windows give up")
        tables.append(table)
        del unused[table]
    return DraftModel(draft_source, draft_spec, tuple(tables))


def _tokenizer_difference(model: ModelSource, vocab: int, draft: ModelSource, draft_vocab: int) -> str | None:
    """Compare each token that both have. A model without a real tokenizer is known only by its vocabulary's size."""
    ours, theirs = model.tokenizer.vocabulary(), draft.tokenizer.vocabulary()
    if ours is None or theirs is None:
        is_missing = [isinstance(it.tokenizer, NoTokenizer) for it in (model, draft)]
        if (ours or theirs) and any(is_missing):
            return f"{(model, draft)[is_missing.index(True)].name} has none"
        return None if vocab == draft_vocab else f"it has {draft_vocab:,} tokens, not {vocab:,}"
    if differing := [token for token in ours.keys() & theirs.keys() if ours[token] != theirs[token]]:
        token = min(differing)
        return f"its token {token} is {theirs[token]!r}, not {ours[token]!r}"
    return None
