"""Finds a checkpoint's quantised tensors, and chooses the format that each fused matrix is held in."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.schemes.base import Module, Scheme, StoredMatrix, unsupported
from kogtune.engine.loader.slices import embedding_name, expected_tensors
from kogtune.engine.loader.tensors import StoredTensors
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
        fused: dict[tuple[str, int], list[str]] = defaultdict(list)
        for expected in expected_tensors(replace(spec, tied=False)):
            if expected.name == embedding_name(spec.dims):
                _refuse_quantized_embedding(_module(tensors, expected.name, expected.shape))
            elif expected.matrix:
                fused[expected.matrix].append(expected.name)
                if part := scheme.open(_module(tensors, expected.name, expected.shape)):
                    self.parts[expected.name] = part
        formats: dict[str, list[WeightFormat | None]] = {name: [] for name in spec.formats}
        for (matrix, _), names in fused.items():
            parts = [self.parts[name] for name in names if name in self.parts]
            formats[matrix].append(held := shared_format(parts) if len(parts) == len(names) else None)
            self.unpacked += [name for name in names if name in self.parts and not held]
        self.spec = replace(spec.with_formats(formats), tied=spec.tied and not any(formats["head"]))


def shared_format(parts: Sequence[StoredMatrix]) -> WeightFormat | None:
    """Return the smallest format that holds every part exactly, or None if there is none."""
    first, formats = parts[0], [part.format for part in parts]
    if any(it.kind != first.format.kind for it in formats):
        return None
    if any(it.reordered for it in formats) and not all(torch.equal(it.groups, first.groups) for it in parts):
        return None  # a matrix's inputs have one order
    zero_points = any(it.zero_points for it in formats)
    coarsest = max(GROUP_SIZES) if zero_points else 0  # the kernels have no zero point for a whole row
    return replace(
        first.format,
        group=min((it.group for it in formats if it.group), default=coarsest),
        scale_dtype=first.format.scale_dtype if len({it.scale_dtype for it in formats}) == 1 else "fp32",
        zero_points=zero_points,
    )


def _module(tensors: StoredTensors, weight: str, shape: Sequence[int]) -> Module:
    return Module(tensors, weight.removesuffix(".weight"), *shape)


def refuse_undeclared(tensors: StoredTensors) -> None:
    """Raise if a checkpoint whose config names no scheme has packed or FP8 weights."""
    coded = (name for name, it in tensors.items() if name.endswith(_PACKED) or it.dtype == "F8_E4M3")
    if name := min(coded, default=None):
        raise KogtuneError(
            f"{tensors.model} has the quantised tensor {name}, but its config.json has no quantization_config; if a "
            "file such as quantize_config.json has the settings, copy them there, with a quant_method"
        )


def _refuse_quantized_embedding(module: Module) -> None:
    if module.has_quantized_weight or module.has_any(*_PACKED, "weight_scale", "weight_scale_inv"):
        raise unsupported(f"a quantised embedding ({module.name})", "16-bit embeddings")
