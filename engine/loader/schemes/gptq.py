"""`quant_method: gptq`. Its tensors are transposed. A word holds eight columns' codes, or eight rows' zero points."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from kogtune.engine.loader.schemes.base import (
    SCALE_TYPES,
    Module,
    Scheme,
    StoredMatrix,
    compile_pattern,
    group_size,
    require,
    require_unset,
)
from kogtune.engine.loader.schemes.int4 import (
    WORDS,
    Rows,
    as_rows,
    column_groups,
    int4_matrix,
    nibbles,
    transposed,
    words_for,
    words_of,
)
from kogtune.engine.loader.tensors import StoredTensor
from kogtune.engine.model.settings import Config, flag, typed

_ONES = 0x11111111  # a one in every nibble


@dataclass(frozen=True)
class _Args:
    """The settings that `dynamic` may override for some modules."""

    size: int
    symmetric: bool
    desc_act: bool

    @classmethod
    def read(cls, settings: Config) -> Self:
        require(settings, "bits", 4)
        require(settings, "pack_dtype", "int32")
        require_unset(settings, "is_marlin_format", "rotation", "adapter")
        return cls(group_size(settings), flag(settings, "sym", True), flag(settings, "desc_act", False))


class Gptq(Scheme):
    def __init__(self, settings: Config) -> None:
        for key in ("checkpoint_format", "format"):
            require(settings, key, "gptq", "gptq_v2")
        self._is_v2 = str(settings.get("checkpoint_format") or settings.get("format")).lower() == "gptq_v2"
        meta = typed(settings, "meta", dict[str, Any], "an object", {})
        self._is_from_gptqmodel = "gptqmodel" in str(meta.get("quantizer")).lower()
        self._args = _Args.read(settings)
        # A pattern that starts with "-:" leaves its modules unquantised, which their tensors show anyway.
        dynamic = typed(settings, "dynamic", dict[str, dict[str, Any]], "each pattern's settings", {})
        self._overrides = [
            (compile_pattern(pattern.removeprefix("+:")), _Args.read({**settings, **changes}))
            for pattern, changes in dynamic.items()
            if not pattern.startswith("-:")
        ]

    def open(self, module: Module) -> StoredMatrix | None:
        if not module.has_any("qweight", "qzeros", "scales"):
            return None
        args = next((args for pattern, args in self._overrides if pattern.match(module.name)), self._args)
        groups = module.group_count(args.size)
        weight = module.expect("qweight", WORDS, [words_for(module.columns), module.rows])
        scales = module.expect("scales", SCALE_TYPES, [groups, module.rows])
        zeros = module.expect("qzeros", WORDS, [groups, words_for(module.rows)])
        return int4_matrix(
            args.size,
            column_groups(module, "g_idx", args.size, required=args.desc_act and groups > 1),
            args.symmetric,
            codes=Rows(weight, lambda *place: nibbles(transposed(*place))),
            scales=Rows(scales, transposed),
            zeros=Rows(zeros, self._zero_points),
        )

    def _zero_points(self, stored: StoredTensor, rows: slice, device: torch.device) -> Tensor:
        """Read zero points. Version 1 stores each less one.

        GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next nibble. Others don't.
        """
        words = stored[:, words_of(rows)].to(device)
        if self._is_v2:
            return as_rows(nibbles(words), rows)
        return as_rows(nibbles(words + _ONES) if self._is_from_gptqmodel else (nibbles(words) + 1) & 15, rows)
