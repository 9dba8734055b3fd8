"""`quant_method: mxfp4`, as in gpt-oss: fused experts of e2m1 codes, with a power of two for every 32 columns."""

import torch

from kogtune.engine.loader.schemes.base import Module, Scheme, StoredMatrix, damaged, unsupported
from kogtune.engine.model.quantized import Quantized
from kogtune.engine.model.settings import Config
from kogtune.kernels.formats import MXFP4

_NAN = 255


class Mxfp4(Scheme):
    fused_format = MXFP4

    def __init__(self, settings: Config) -> None:
        """The format has no settings, and the tensors say which modules have it."""

    def open(self, module: Module) -> StoredMatrix | None:
        if module.has_quantized_weight:
            raise unsupported(f"MXFP4 in {module.name}", "MXFP4 in gpt-oss's experts")
        return None

    def open_fused(self, module: Module, experts: int) -> StoredMatrix | None:
        names, tensors = (f"{module.name}_blocks", f"{module.name}_scales"), module.tensors
        if not any(name in tensors for name in names):
            return None
        if module.columns % MXFP4.group:
            raise unsupported(f"MXFP4 rows of {module.columns} columns", f"multiples of {MXFP4.group}")
        grid = experts, module.rows, module.group_count(MXFP4.group)
        blocks, scales = (
            tensors.expect(names[0], ["U8"], [*grid, MXFP4.group // 2]),
            tensors.expect(names[1], ["U8"], grid),
        )
        groups = module.adjacent_groups(MXFP4.group)

        def read(run: slice, device: torch.device) -> Quantized:
            pairs, exponents = blocks[run].to(device), scales[run].to(device).flatten(0, 1)
            if (exponents == _NAN).any():
                raise damaged(scales, "a scale that isn't finite")
            codes = torch.stack((pairs & 15, pairs >> 4), -1).view(-1, module.columns)
            return Quantized("mxfp4", codes, exponents, None, groups.to(device))

        return StoredMatrix(MXFP4, groups, read)
