from dataclasses import replace

import pytest
import torch

from kogtune.engine.model.packed import PackedWeight
from kogtune.kernels.layer import Matrix
from tests.support.quantized import FORMATS, as_multiplied, random_quantized


def packed(held, part, width, parts=1):
    matrix = Matrix(len(part.codes) // parts, width + held.spare_columns, parts, format=held)
    weight = PackedWeight.allocate(matrix, held, 1, torch.device("cpu"))[0]
    for rows in torch.arange(matrix.rows).split(7):
        weight.fill(0, rows, part.part(rows))
    return weight


@pytest.mark.parametrize("held", FORMATS, ids=lambda held: held.name)
def test_packing_keeps_every_value_and_takes_the_bytes_that_are_counted(held):
    whole = random_quantized(held, 2 * 21, 200)
    weight = packed(held, whole, 200, parts=2)
    assert torch.equal(as_multiplied(weight), whole.dequantize())
    tensors = [it for it in (weight.words, weight.scales, weight.order) if it is not None]
    assert sum(it.nbytes for it in tensors) == weight.matrix.bytes(2)


@pytest.mark.parametrize("held", [*FORMATS, replace(FORMATS[3], reordered=True)], ids=lambda held: held.name)
@pytest.mark.parametrize(("width", "lanes"), [(512, 2), (384, 4), (400, 2), (250, 3), (96, 8)])
def test_any_cut_between_lanes_keeps_every_value(held, width, lanes):
    whole, lane_width = random_quantized(held, 5, width), -(-width // lanes)
    shares = (whole.part(slice(None), slice(at, at + lane_width)) for at in range(0, width, lane_width))
    weights = [packed(held.cut(width, lane_width), share, lane_width) for share in shares]
    joined = torch.cat([as_multiplied(weight) for weight in weights], 1)
    assert torch.equal(joined[:, :width], whole.dequantize())
    assert not joined[:, width:].any()
