"""Finds a checkpoint's quantised tensors, and chooses the format that each fused matrix is held in."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.layouts import Location, is_fused, locate, stored_name
from kogtune.engine.loader.schemes.base import Module, Scheme, StoredMatrix, unsupported
from kogtune.engine.loader.slices import embedding_name, expected_tensors
from kogtune.engine.loader.tensors import FLOAT_TYPES, StoredTensors
from kogtune.engine.model.spec import ModelSpec
from kogtune.kernels.formats import GROUP_SIZES, WeightFormat

_PACKED = "qweight", "weight_packed"  # what the INT4 schemes store in place of `weight`


class QuantizedMatrices:
    """The quantised part of an open checkpoint, which is empty if there is no scheme."""

    def __init__(self, scheme: Scheme | None, tensors: StoredTensors, spec: ModelSpec) -> None:
        self.parts: dict[str, StoredMatrix] = {}  # by the name that each would have in 16 bits
        self.unpacked: list[str] = []  # the parts whose matrix has no packed format, and so is held in 16 bits
        self.spec = spec  # with the formats that the checkpoint gives it
        if scheme is None:
            return
        _refuse_quantized_fused_experts(tensors, scheme)
        # The parts of each layer's matrix. A routed part has a name for each expert.
        parts_of: dict[tuple[str, int], list[tuple[str, ...]]] = defaultdict(list)
        for expected in expected_tensors(untied := replace(spec, tied=False)):
            if expected.name == embedding_name(spec.dims):
                _refuse_quantized_embedding(_module(tensors, stored_name(expected.name, tensors), expected.shape))
            elif expected.matrix:
                location = locate(expected, tensors, untied)
                parts_of[expected.matrix].append(location.names)
                opened = {name: _open(scheme, tensors, name, location) for name in location.names}
                self.parts |= {name: part for name, part in opened.items() if part}
        formats: dict[str, list[WeightFormat | None]] = {name: [None] * len(it) for name, it in spec.formats.items()}
        for (matrix, layer), parts in parts_of.items():
            formats[matrix][layer] = self._format(parts)
        self.spec = replace(spec.with_formats(formats), tied=spec.tied and not any(formats["head"]))

    def _format(self, parts: Sequence[Sequence[str]]) -> WeightFormat | None:
        """Return the format of a layer's matrix. If it has none, note its quantised parts in `unpacked`."""
        held, quantized = None, [name for names in parts for name in names if name in self.parts]
        if len(quantized) == sum(map(len, parts)):
            held = _shared_format([[self.parts[name] for name in names] for names in zip(*parts, strict=True)])
        self.unpacked += [] if held else quantized
        return held


def _shared_format(experts: Sequence[Sequence[StoredMatrix]]) -> WeightFormat | None:
    """Return the smallest format that holds each expert's parts exactly, or None if there is none.

    A matrix that isn't routed counts as one expert.
    """
    formats = [part.format for parts in experts for part in parts]
    if len({it.kind for it in formats}) > 1 or not all(map(_have_one_order, experts)):
        return None
    zero_points = any(it.zero_points for it in formats)
    coarsest = max(GROUP_SIZES) if zero_points else 0  # the kernels have no zero point for a whole row
    return replace(
        formats[0],
        group=min((it.group for it in formats if it.group), default=coarsest),
        scale_dtype=formats[0].scale_dtype if len({it.scale_dtype for it in formats}) == 1 else "fp32",
        zero_points=zero_points,
        reordered=any(it.reordered for it in formats),
    )


def _have_one_order(parts: Sequence[StoredMatrix]) -> bool:
    """Return whether the parts can share their inputs."""
    return not any(it.format.reordered for it in parts) or all(torch.equal(it.groups, parts[0].groups) for it in parts)


def _open(scheme: Scheme, tensors: StoredTensors, name: str, location: Location) -> StoredMatrix | None:
    module = _module(tensors, name, location.shape[-2:])
    return scheme.open(module) if location.fused_rows is None else scheme.open_fused(module, location.shape[0])


def _module(tensors: StoredTensors, weight: str, shape: Sequence[int]) -> Module:
    return Module(tensors, weight.removesuffix(".weight"), *shape)


def refuse_undeclared(tensors: StoredTensors) -> None:
    """Raise if a checkpoint whose config names no scheme has packed or FP8 weights."""
    coded = (name for name, it in tensors.items() if name.endswith((*_PACKED, "_blocks")) or it.dtype == "F8_E4M3")
    if name := min(coded, default=None):
        raise KogtuneError(
            f"{tensors.model} has the quantised tensor {name}, but its config.json has no quantization_config; if a "
            "file such as quantize_config.json has the settings, copy them there, with a quant_method"
        )


def _refuse_quantized_fused_experts(tensors: StoredTensors, scheme: Scheme) -> None:
    coded = (name for name, it in tensors.items() if is_fused(name) and it.dtype not in FLOAT_TYPES)
    if scheme.fused_format is None and (name := min(coded, default=None)):
        raise unsupported(f"fused experts ({name})", "quantised experts that are stored one by one, and MXFP4")


def _refuse_quantized_embedding(module: Module) -> None:
    if module.has_quantized_weight or module.has_any(*_PACKED, "weight_scale", "weight_scale_inv"):
        raise unsupported(f"a quantised embedding ({module.name})", "16-bit embeddings")
