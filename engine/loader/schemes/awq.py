"""`quant_method: awq`, in AutoAWQ's GEMM layout. Its tensors are transposed, and each word holds eight rows."""

import torch
from torch import Tensor

from kogtune.engine.loader.schemes.base import (
    SCALE_TYPES,
    Module,
    Scheme,
    StoredMatrix,
    group_size,
    require,
    require_unset,
    unsupported,
)
from kogtune.engine.loader.schemes.int4 import (
    WORDS,
    Rows,
    as_rows,
    int4_matrix,
    nibbles,
    transposed,
    words_for,
    words_of,
)
from kogtune.engine.loader.tensors import StoredTensor
from kogtune.engine.model.settings import Config, flag

_NIBBLE_OF_ROW = [0, 4, 1, 5, 2, 6, 3, 7]


class Awq(Scheme):
    def __init__(self, settings: Config) -> None:
        require(settings, "bits", 4)
        require(settings, "w_bit", 4)  # AutoAWQ's own files have this and `q_group_size`, and vLLM reads both
        for key in ("version", "format", "checkpoint_format"):
            require(settings, key, "gemm")
        require_unset(settings, "rotation", "adapter")
        if settings.get("backend") == "llm-awq":
            raise unsupported("the llm-awq layout", "'gemm'")
        self._size = group_size(settings, "q_group_size" if "q_group_size" in settings else "group_size")
        self._symmetric = not flag(settings, "zero_point", True)

    def open(self, module: Module) -> StoredMatrix | None:
        if not module.has_any("qweight", "qzeros", "scales"):
            return None
        groups, words = module.group_count(self._size), words_for(module.rows)
        weight = module.expect("qweight", WORDS, [module.columns, words])
        scales = module.expect("scales", SCALE_TYPES, [groups, module.rows])
        has_zeros = not self._symmetric or module.get("qzeros")
        zeros = module.expect("qzeros", WORDS, [groups, words]) if has_zeros else None
        return int4_matrix(
            self._size,
            module.adjacent_groups(self._size),
            self._symmetric,
            codes=Rows(weight, _unpack),
            scales=Rows(scales, transposed),
            zeros=Rows(zeros, _unpack) if zeros else None,
        )


def _unpack(stored: StoredTensor, rows: slice, device: torch.device) -> Tensor:
    shuffled = nibbles(stored[:, words_of(rows)].to(device))
    return as_rows(shuffled.view(len(shuffled), -1, 8)[..., _NIBBLE_OF_ROW].flatten(1), rows)
