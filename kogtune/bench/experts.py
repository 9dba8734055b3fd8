"""Counts the experts that a batch reads, from the real routing of its tokens."""

from collections.abc import Sequence
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from kogtune.engine.backends.base import Backend
from kogtune.engine.reference.routing import empty_choices


def experts_per_step(backend: Backend[Any], sequences: Sequence[Sequence[int]], steps: int) -> float:
    """Return the mean number of distinct experts that a sparse layer reads in a step.

    Each sequence is a prompt and its reply of `steps` tokens. They are batched in order, and a batch's sequences are
    taken to move in step. This prefills each of them again, over whatever the KV pool holds.
    """
    rows = backend.placement.max_batch
    choices = [_decoding_choices(backend, sequence, steps) for sequence in sequences]
    batches = (torch.cat(choices[first : first + rows], -1) for first in range(0, len(choices), rows))
    return mean(1 + float((batch.sort().values.diff() != 0).sum(-1).double().mean()) for batch in batches)


def _decoding_choices(backend: Backend[Any], sequence: Sequence[int], steps: int) -> Tensor:
    """Return the `[sparse layers, steps, top_k]` experts of the steps that chose a sequence's last tokens."""
    dims, inputs = backend.placement.spec.dims, sequence[:-1]
    choices = empty_choices(dims, len(inputs))
    assert choices is not None
    backend.logits(inputs, prefilled=len(inputs) - 1, choices=choices)
    return choices[dims.model_sparse_layers, -steps:]
