"""Single device functions in Triton's interpreter: packing pairs, unpacking weights, and dealing attention's shares."""

from collections import Counter, namedtuple
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kogtune.engine.backends.interpreter import InterpreterLauncher
from kogtune.engine.model.packed import PackedWeight
from kogtune.engine.model.quantized import Quantized
from kogtune.engine.worker import Worker
from kogtune.kernels.common.parameters import COMMON_CHOICES
from kogtune.kernels.dimensions import Dimensions
from kogtune.kernels.formats import WeightFormat
from kogtune.kernels.interpreter import SharedAddress
from kogtune.kernels.layer import Matrix
from kogtune.kernels.paging import MAX_BATCH
from kogtune.kernels.portable.build import PortableBuild
from kogtune.kernels.portable.config import interpreter_config
from kogtune.kernels.sharding import ShardingPlan
from kogtune.kernels.vendor import INTERPRETER, Machine
from tests.kernels import device_functions
from tests.kernels.device_functions import MAX_CTAS, MAX_SHARES, PAIRS, SHARE_FIELDS, TAGS
from tests.support.sabotage import FEW_TAGS

POINTERS = {torch.int32: "*i32", torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16"}

Share = namedtuple("Share", SHARE_FIELDS)


@pytest.fixture(scope="module")
def interpret():
    """`interpret(name, key=value)` runs a kernel of device_functions.py, and returns its tensors by name."""

    def run(name, **arguments):
        signature, tensors = {}, {}
        for key, value in arguments.items():
            if isinstance(value, torch.Tensor):
                signature[key], tensors[key] = POINTERS[value.dtype], InterpreterLauncher(1).place(value, None)
                arguments[key] = SharedAddress(tensors[key].untyped_storage().filename, 0)
            else:
                signature[key] = "i32" if isinstance(value, int) else value
        worker.call(60, name, signature, tuple(arguments.values()))
        return tensors

    with closing(Worker(device_functions.entry)) as worker:
        yield run


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def zeros(*shape, dtype=torch.int32):
    return torch.zeros([int(size) for size in shape], dtype=dtype)


def sent(interpret, first, second, dtype, tag):
    """Return the values that a reader gets. Whatever they are, every word must show the tag's lowest bit."""
    outputs = {"received": zeros(PAIRS, 2, dtype=dtype), "tag_bits": zeros(PAIRS)}
    tensors = interpret("send_pairs", first=first.float(), second=second.float(), tag=tag, **outputs)
    assert tensors["tag_bits"].unique().tolist() == [tag & 1]
    return tensors["received"].unbind(1)


def every_value(dtype):
    return torch.arange(int(PAIRS)).to(torch.int16).view(dtype)


def same_bits(left, right):
    return (left.view(torch.int16) == right.view(torch.int16)) | (left.isnan() & right.isnan())


@pytest.mark.parametrize("tag", [1, 254])
def test_a_pair_of_bfloat16s_is_exact_in_range_and_a_smaller_value_stays_small(interpret, tag):
    values = every_value(torch.bfloat16)
    first, second = sent(interpret, values, values.flip(0), torch.bfloat16, tag)
    small, in_range = values.abs() < 2.0**-62, (values.abs() >= 2.0**-62) & (values.abs() < 2.0**65)
    assert same_bits(first, values)[in_range].all()
    assert first[small].abs().max() <= 2.0**-62
    assert same_bits(second, values.flip(0)).all()


@pytest.mark.parametrize("tag", [1, 254])
def test_a_pair_of_float16s_loses_only_the_first_ones_last_bit(interpret, tag):
    values = every_value(torch.float16)
    first, second = sent(interpret, values, values.flip(0), torch.float16, tag)
    assert torch.equal(first.view(torch.int16)[~values.isnan()], values.view(torch.int16)[~values.isnan()] & ~1)
    assert same_bits(second, values.flip(0)).all()


def test_both_values_of_a_pair_are_rounded_to_the_nearest_bfloat16(interpret):
    values = torch.randn(int(PAIRS), generator=torch.Generator().manual_seed(0))
    assert all(torch.equal(it, values.bfloat16()) for it in sent(interpret, values, values, torch.bfloat16, 2))


def test_the_lowest_bit_of_a_tag_alternates_across_the_wrap(interpret):
    following, tags = interpret("next_tags", following=zeros(TAGS))["following"].tolist(), [0]  # 0 is a cleared word
    for _ in range(600):
        tags.append(following[tags[-1]])
    assert set(tags[1:]) == set(range(1, 255))
    assert [tag & 1 for tag in tags] == [step & 1 for step in range(len(tags))]
    assert [tag & 1 for tag in FEW_TAGS] == [1, 0] * (len(FEW_TAGS) // 2)  # so the tests' short cut is a fair one


def attention_build(kv_heads, ctas, window, split_positions, keys_per_thread):
    """Return a batched build whose second layer has the window."""
    dims = Dimensions(2, 64, 64, kv_heads, kv_heads, 64, 64, (0, window))
    config = interpreter_config(dims, 1, batched=True)
    config = replace(config, programs=ctas, split_positions=split_positions, keys_per_thread=keys_per_thread)
    return PortableBuild(ShardingPlan(dims), "bf16", config, Machine(INTERPRETER), batch_rows=MAX_BATCH)


def dealt(interpret, build, positions, continuing=0):
    """Return each CTA's shares of the second layer, in a step with these positions."""
    plan = build.plan
    tensors = interpret(
        "list_shares",
        positions=ints(positions),
        continuing=continuing,
        layer=1,
        places=ints(plan.cache_layout.places),
        windows=ints(plan.dims.windows),
        count=zeros(1),
        firsts=zeros(MAX_CTAS),
        shares=zeros(MAX_SHARES, len(SHARE_FIELDS)),
        build=build,
    )
    shares = [Share(*fields) for fields in tensors["shares"][: tensors["count"]].tolist()]
    return [shares[first :: plan.ctas] for first in tensors["firsts"][: plan.ctas].tolist()]


lengths = st.integers(0, 20) | st.integers(0, 300) | st.integers(0, 3000)
steps = st.lists(st.just(-1) | lengths, min_size=MAX_BATCH, max_size=MAX_BATCH)  # -1 for an idle row
attention_builds = st.builds(
    attention_build,
    kv_heads=st.integers(1, 8),
    ctas=st.integers(1, int(MAX_CTAS)),
    window=lengths,
    split_positions=st.sampled_from(COMMON_CHOICES["split_positions"]),
    keys_per_thread=st.sampled_from(COMMON_CHOICES["keys_per_thread"]),
)


@settings(max_examples=60)
@given(attention_builds, steps)
@example(attention_build(8, 256, 0, 64, 2), [3000] * MAX_BATCH)  # the most splits that a step can have
def test_tiles_and_recent_positions_cover_each_rows_window_once_in_even_shares(interpret, build, positions):
    plan, window = build.plan, build.plan.dims.windows[1]
    by_cta, by_head = dealt(interpret, build, positions), {}
    assert max(map(len, by_cta)) - min(map(len, by_cta)) <= 1
    for share in (share for shares in by_cta for share in shares):
        by_head.setdefault((share.row, share.kv_head), []).append(share)
    live = [row for row, position in enumerate(positions) if position >= 0]
    assert set(by_head) == {(row, head) for row in live for head in range(plan.dims.kv_heads)}

    for (row, _), shares in by_head.items():
        position = positions[row]
        oldest = max(position + 1 - window, 0) if window else 0
        assert sorted(share.split for share in shares) == list(range(len(shares)))
        assert {(share.splits, share.oldest) for share in shares} == {(len(shares), oldest)}
        assert len(shares) <= plan.attentions[0].most_splits
        tiles = [range(share.start, share.end, share.stride) for share in shares]
        if plan.attentions[0].shared_rows > 1 and len(shares) >= plan.attentions[0].sharing_splits:
            assert not tiles.pop(next(at for at, share in enumerate(shares) if share.split == len(shares) - 1))
        assert max(map(len, tiles)) - min(map(len, tiles)) <= 1
        covered = Counter(range(max(position - MAX_BATCH, oldest), position + 1))
        for starts in tiles:
            for start in starts:
                covered.update(range(max(start, oldest), min(start + plan.attentions[0].tile_keys, starts.stop)))
        assert covered == Counter(range(oldest, position + 1))


@settings(max_examples=20)
@given(attention_builds, steps, st.integers(0, MAX_BATCH - 1))
def test_a_rows_shares_are_the_same_as_when_it_is_alone(interpret, build, positions, row):
    def shares_of(row, positions):
        return sorted(it[1:] for shares in dealt(interpret, build, positions) for it in shares if it.row == row)

    assert shares_of(row, positions) == shares_of(0, [positions[row]] + [-1] * (MAX_BATCH - 1))


@settings(max_examples=40)
@given(attention_builds, lengths, st.integers(2, MAX_BATCH), st.integers(0, MAX_BATCH - 1))
@example(attention_build(2, 16, 100, 64, 2), 380, MAX_BATCH, 5)  # its rows have two numbers of splits
def test_rows_that_share_tiles_each_see_the_ones_that_they_see_alone(interpret, build, start, rows, row):
    row, window = row % rows, build.plan.dims.windows[1]
    oldest, end = max(start + row + 1 - window, 0) if window else 0, start + row - MAX_BATCH

    def seen(row, positions, continuing):
        shares = [it for each in dealt(interpret, build, positions, continuing) for it in each]
        assert all(it.rows <= build.plan.attentions[0].shared_rows for it in shares)
        return sorted(
            (it.kv_head, it.split, it.splits, [(tile, min(it.end, end)) for tile in tiles_of(it)])
            for it in shares
            if it.row <= row < it.row + it.rows
        )

    def tiles_of(share):
        tiles = range(share.start, share.end, share.stride)
        return [tile for tile in tiles if max(tile, oldest) < min(tile + build.plan.attentions[0].tile_keys, end)]

    together = [start + at if at < rows else -1 for at in range(MAX_BATCH)]
    assert seen(row, together, (1 << rows) - 2) == seen(0, [start + row] + [-1] * (MAX_BATCH - 1), 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["fp8", "int4", "mxfp4"])
def test_every_code_unpacks_exactly_and_in_column_order(interpret, kind, dtype):
    held = WeightFormat(kind, 0, "fp32")
    codes = (torch.randperm(16 * 256, generator=torch.Generator().manual_seed(0)) % 2**held.bits).view(16, 256)
    codes[codes & 0x7F == 0x7F] = 0  # the loader refuses NaNs
    quantized = Quantized(kind, codes.to(torch.uint8), torch.ones(16, 1), None, torch.zeros(256, dtype=torch.int64))
    packed = PackedWeight.allocate(Matrix(16, 256, format=held), held, 1, torch.device("cpu"))[0]
    packed.fill(0, torch.arange(16), quantized)

    words = packed.words[0, 0].transpose(0, 1).contiguous()
    values = interpret(
        "unpack_rows", words=words, values=zeros(16, 256, dtype=dtype), bits=held.bits, is_float=int(kind != "int4")
    )["values"]
    assert torch.equal(values.float(), quantized.dequantize())
