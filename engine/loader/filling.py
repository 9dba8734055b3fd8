"""Copies a checkpoint's tensors into every rank's weights, a slab at a time, so the host never holds much."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import torch
from torch import Tensor

from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.layouts import Location, locate
from kogtune.engine.loader.rounding import round_to_nearest
from kogtune.engine.loader.schemes.base import StoredMatrix
from kogtune.engine.loader.slices import weight_slices
from kogtune.engine.loader.tensors import StoredTensors
from kogtune.engine.model.quantized import Quantized
from kogtune.engine.model.spec import ModelSpec
from kogtune.engine.model.weights import Weights
from kogtune.kernels.formats import WeightFormat

Parts = Mapping[str, StoredMatrix]  # the quantised tensors, by the name that each would have in 16 bits


def fill_weights(ranks: Sequence[Weights], spec: ModelSpec, tensors: StoredTensors, parts: Parts) -> None:
    """Read each slab once, onto the first device that needs it, and give every rank its share."""
    formats, devices = spec.formats, [weights.embedding.device for weights in ranks]
    for slices in zip(*map(weight_slices, ranks), strict=True):
        whole = slices[0]
        location, held = locate(whole, tensors, spec), whole.format_in(formats)
        for slab in whole.slabs():
            device = next((device for device, it in zip(devices, slices, strict=True) if it.needs(slab)), None)
            if device is None:  # a rehearsal loads only the first rank
                continue
            for run, stored in _read(location, tensors, parts, slab, device):
                if whole.matrix == ("mtp_head", 0) and isinstance(stored, Quantized):  # this copy has its own format
                    stored = stored.dequantize()
                values = _rounded(stored, held, location, run) if held and isinstance(stored, Tensor) else stored
                for weight_slice in slices:
                    weight_slice.fill(run, values)


def _read(
    location: Location, tensors: StoredTensors, parts: Parts, slab: slice, device: torch.device
) -> Iterator[tuple[slice, Tensor | Quantized]]:
    """Yield a slab's values. A slab of experts comes in runs that are stored alike, as packing one alone is slow."""
    if not location.one_by_one:
        part = parts.get(location.names[0])
        values = part.read(slab, device) if part else location.read(tensors, slab, device)
        if isinstance(values, Quantized) and location.fused_rows:
            every_row = torch.arange(len(values.codes), device=device).view(-1, location.shape[1])
            values = values.part(every_row[:, location.fused_rows].flatten())
        yield slab, values
        return
    start, rows = slab.start, slice(0, location.shape[0])
    for _, alike in groupby(map(parts.get, location.names[slab]), key=lambda it: it and (it.format, id(it.groups))):
        experts = list(alike)
        run, quantized = slice(start, start + len(experts)), [it.read(rows, device) for it in experts if it]
        yield run, Quantized.stacked(quantized) if quantized else location.read(tensors, run, device)
        start = run.stop


def _rounded(values: Tensor, held: WeightFormat, location: Location, run: slice) -> Quantized:
    rounded = round_to_nearest(values, held)
    if not (is_finite := rounded.scales.isfinite()).all():
        first = run.start + int(is_finite.reshape(len(values), -1).all(1).int().argmin())
        name = location.names[first if location.one_by_one else 0]
        raise KogtuneError(f"{name} has a weight that isn't finite, so it can't be quantised")
    return rounded
