"""`quant_method: compressed-tensors`, as llm-compressor writes it: FP8, or INT4 with eight columns to a word."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.schemes.base import (
    SCALE_TYPES,
    Module,
    Scheme,
    StoredMatrix,
    compile_pattern,
    damaged,
    group_size,
    require,
    require_unset,
    unsupported,
)
from kogtune.engine.loader.schemes.fp8 import WHOLE_TENSOR, Block, fp8_matrix, read_block
from kogtune.engine.loader.schemes.int4 import (
    INDICES,
    UNEXPECTED_ZEROS,
    WORDS,
    Rows,
    as_rows,
    column_groups,
    int4_matrix,
    nibbles,
    upright,
    words_for,
    words_of,
)
from kogtune.engine.loader.tensors import StoredTensor
from kogtune.engine.model.settings import Config, count, flag, typed

_Opener = Callable[[Module], StoredMatrix]
_OBJECT = dict[str, Any]
_REGEX = "re:"


class CompressedTensors(Scheme):
    def __init__(self, settings: Config) -> None:
        require_unset(settings, "transform_config", "moe_sparsity_config")
        if (sparsity := typed(settings, "sparsity_config", _OBJECT, "an object", {}).get("format", "dense")) != "dense":
            raise unsupported(f"the sparsity format {sparsity!r:.80}", "dense matrices")
        self._openers: dict[str, _Opener] = {}
        for group in typed(settings, "config_groups", dict[str, _OBJECT], "each group's settings", {}).values():
            if group.get("weights"):  # otherwise it quantises only activations
                opener = _opener(group, group.get("format") or settings.get("format"))
                self._openers |= dict.fromkeys(typed(group, "targets", list[str], "a list of modules"), opener)
        patterns = sorted(target for target in self._openers if target.startswith(_REGEX))
        self._patterns = {target: compile_pattern(target.removeprefix(_REGEX)) for target in patterns}

    def open(self, module: Module) -> StoredMatrix | None:
        if not module.has_quantized_weight and not module.has_any("weight_packed", "weight_scale"):
            return None
        # As in compressed-tensors, a module's name comes before a pattern, and a pattern before its class.
        matched = (target for target, pattern in self._patterns.items() if pattern.match(module.name))
        for target in (module.name, *matched, "Linear"):
            if target in self._openers:
                return self._openers[target](module)
        raise KogtuneError(f"{module.name} is stored quantised, but no config group in config.json targets it")


def _opener(group: Config, layout: object) -> _Opener:
    """Return the function that opens a config group's modules, or raise if their scheme isn't supported."""
    args = typed(group, "weights", _OBJECT, "an object")
    kind = f"{str(args.get('type') or 'int').lower():.20}{count(args, 'num_bits', 8)}"
    if kind not in ("float8", "int4"):
        raise unsupported(f"{kind!r} weights in the format {layout!r:.80}", "float8 and int4")
    layouts = ["pack-quantized"] if kind == "int4" else ["float-quantized", "naive-quantized"]
    require({"format": layout}, "format", *layouts, "mixed-precision")
    require_unset(args, "dynamic")
    strategy = str(args.get("strategy") or ("group" if args.get("group_size") else "tensor")).lower()
    require({"strategy": strategy}, "strategy", "channel", "group", *(["tensor", "block"] if kind == "float8" else []))
    block, symmetric = _block(args, strategy), flag(args, "symmetric", True)
    if kind == "int4":
        is_scattered = args.get("actorder") in (True, "group", "dynamic")
        return partial(_open_int4, size=block[1], symmetric=symmetric, is_scattered=is_scattered)
    if not symmetric:
        raise unsupported("asymmetric FP8", "symmetric FP8")
    return partial(_open_fp8, block=block)


def _block(args: Config, strategy: str) -> Block:
    match strategy:
        case "block":
            return read_block(args, "block_structure")
        case "group":
            return 1, group_size(args)
        case "channel":
            return 1, 0
    return WHOLE_TENSOR


def _open_fp8(module: Module, block: Block) -> StoredMatrix:
    _require_zeros(module.get("weight_zero_point"))
    return fp8_matrix(module, "weight_scale", block)


def _open_int4(module: Module, size: int, symmetric: bool, is_scattered: bool) -> StoredMatrix:
    groups, shape = module.group_count(size), [module.rows, module.columns]
    weight = module.expect("weight_packed", WORDS, [module.rows, words_for(module.columns)])
    scales = module.expect("weight_scale", SCALE_TYPES, [module.rows, groups])
    if (stored_shape := module.expect("weight_shape", INDICES, [2]))[...].tolist() != shape:
        raise KogtuneError(f"{stored_shape.name} is {stored_shape[...].tolist()}, but config.json implies {shape}")
    zeros = module.get("weight_zero_point")
    if not symmetric or (zeros and zeros.dtype in WORDS):
        zeros = module.expect("weight_zero_point", WORDS, [words_for(module.rows), groups])
    else:
        _require_zeros(zeros)
        zeros = None
    return int4_matrix(
        size,
        column_groups(module, "weight_g_idx", size, required=is_scattered),
        symmetric,
        codes=Rows(weight, lambda *place: nibbles(upright(*place))),
        scales=Rows(scales, upright),
        zeros=Rows(zeros, _zero_points) if zeros else None,
    )


def _zero_points(stored: StoredTensor, rows: slice, device: torch.device) -> Tensor:
    return as_rows(nibbles(stored[words_of(rows)].to(device).T), rows)


def _require_zeros(zero_points: StoredTensor | None) -> None:
    """Raise unless a symmetric module's unpacked zero points, if it stores any, are all zero."""
    if zero_points and zero_points[...].float().any():
        raise damaged(zero_points, UNEXPECTED_ZEROS)
