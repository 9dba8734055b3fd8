"""How a plan assigns rows, streamed KV positions and buffers to CTAs."""

from dataclasses import replace
from itertools import count, pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune.kernels import tiled
from kogtune.kernels.common.sync.peer_buffer import PeerBuffer
from kogtune.kernels.dimensions import Experts, round_up
from kogtune.kernels.hardware import MMA_ROWS, PAGE_WORDS
from kogtune.kernels.hopper import streamed_kv
from kogtune.kernels.hopper.config import CHOICES
from kogtune.kernels.paging import MAX_BATCH, PAGE_SIZE
from kogtune.kernels.plan import Plan, input_words
from kogtune.kernels.sharding import ShardingPlan
from kogtune.kernels.tiled import RESULT_COLUMNS, Tiled
from tests.support.builds import dimensions


def in_python(function, *arguments):
    """Run one of tiled.py's device functions, which are plain arithmetic."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("member_of", "row_block_output"):
            patch.setattr(tiled, name, getattr(tiled, name).fn)
        return function.fn(*arguments)


def rows_of(matrix, ctas):
    rows = []
    for cta in ctas:
        for block in range(in_python(tiled.row_block_count, matrix, cta)):
            start, output = (
                in_python(it, matrix, cta, block) for it in (tiled.row_block_start, tiled.row_block_output)
            )
            rows += range(start, start + min(matrix.tile_rows, matrix.outputs - output))
    return sorted(rows)


@given(st.integers(1, 3000), st.sampled_from([1, 2]), st.integers(1, 160), st.sampled_from([*CHOICES["warps"], 64]))
def test_every_row_is_assigned_to_exactly_one_cta(outputs, parts, ctas, tile_rows):
    matrix = Tiled(outputs, 64, parts, tile_rows=tile_rows, tile_width=256, ctas=ctas)
    assert rows_of(matrix, range(ctas)) == list(range(matrix.rows))


@given(dimensions(), st.integers(1, 160), st.integers(1, 15), st.integers(1, 900))
def test_every_team_covers_an_experts_rows(dims, ctas, top_k, ffn):
    sparse = replace(dims, hidden=dims.hidden % 900 + 1, experts=Experts(16, top_k, ffn, (0, 1)))
    plan = Plan(ShardingPlan(sparse), ctas, MMA_ROWS, 512, has_ring=True, batch_rows=MAX_BATCH)
    assert plan.teams <= top_k and 0 < plan.teams * plan.team_size <= ctas
    last_team = range((plan.teams - 1) * plan.team_size, plan.teams * plan.team_size)
    for matrix in (it for it in plan.matrices if it.routed):
        assert rows_of(matrix, last_team) == list(range(matrix.rows))
        if matrix.holds_inputs:  # a CTA that polled for them and published nothing could miss a round
            assert all(in_python(tiled.row_block_count, matrix, cta) for cta in last_team)


@given(dimensions(), st.integers(1, 160), st.sampled_from([(16, 256), (16, 1024), (64, 128)]), st.booleans())
def test_a_batchs_tile_groups_and_chunks_of_inputs_cover_each_matrix(dims, ctas, tile, has_ring):
    plan = Plan(ShardingPlan(dims), ctas, *tile, has_ring=has_ring, batch_rows=MAX_BATCH)
    for matrix in plan.matrices:
        blocks = [in_python(tiled.row_block_count, matrix, cta) for cta in range(ctas)]
        assert (sum(blocks), max(blocks)) == (matrix.output_blocks * matrix.parts, matrix.most_blocks)
        assert 0 <= matrix.output_blocks * matrix.tile_rows - matrix.outputs < matrix.tile_rows
        assert 0 <= matrix.tile_columns * matrix.tile_width - matrix.width < matrix.tile_width
        assert matrix.group_blocks * MAX_BATCH == RESULT_COLUMNS
        assert matrix.group_blocks % matrix.parts == 0  # gate and up rows are in one group
        chunk_words, row_words = matrix.chunk_tiles * matrix.tile_width // 2, input_words(matrix.width, MAX_BATCH)
        assert PAGE_WORDS % chunk_words == row_words % PAGE_WORDS == 0  # no chunk crosses a page
        assert round_up(matrix.width, 2 * chunk_words) <= 2 * row_words


@given(st.sampled_from([16, 64, 256]), st.sampled_from([16, 32, 64]), st.integers(0, 400), st.integers(1, 400))
def test_the_tma_copies_each_position_of_a_share_once_and_no_other_page(tile_keys, box_keys, oldest, length):
    box_keys, end, origins = min(box_keys, tile_keys), oldest + length, []
    plan = SimpleNamespace(tile_keys=tile_keys, key_width=64, head_planes=1)
    keys = SimpleNamespace(block_shape=[1, box_keys, 64])
    cached = SimpleNamespace(oldest=oldest, page=lambda position: position // PAGE_SIZE)
    share = SimpleNamespace(cached=cached, start=oldest // tile_keys * tile_keys, end=end, stride=tile_keys)
    ring = SimpleNamespace(fill=lambda _, source, boxes: origins.extend(boxes if source is keys else ()))
    language = SimpleNamespace(where=lambda test, yes, no: yes if test else no, static_range=range, constexpr=int)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streamed_kv, "gl", language)
        patch.setattr(streamed_kv, "PAGE_SIZE", PAGE_SIZE)
        stream = SimpleNamespace(keys=keys, values=None)
        streamed_kv.CacheStream._stream_share.fn(stream, ring, 0, plan, share)
    used = []
    for start, (page, first, _) in zip(count(share.start, box_keys), origins):
        assert first + box_keys <= PAGE_SIZE
        copied = [page * PAGE_SIZE + slot for slot in range(max(first, 0), first + box_keys)]
        assert copied in ([], list(range(start, start + box_keys)))  # a key's place in a tile never depends on `end`
        assert all(oldest // PAGE_SIZE <= at // PAGE_SIZE <= (end - 1) // PAGE_SIZE for at in copied)
        used += [at for at in copied if oldest <= at < end]
    assert used == list(range(oldest, end))


def buffer_sizes(plan):
    return {name: end - start for (name, start), (_, end) in pairwise(vars(plan.buffers).items())}


@given(dimensions(), st.integers(1, 160))
def test_buffers_are_aligned_and_disjoint(dims, ctas):
    plan = Plan(ShardingPlan(dims), ctas, 8, 256)
    sizes = buffer_sizes(plan)
    assert all(start % 4 == 0 for start in vars(plan.buffers).values())
    assert [name for name, size in sizes.items() if size <= 0] == ["merged"]  # only delayed lanes use it
    assert plan.buffers.candidates - plan.buffers.activations >= dims.ffn + -dims.ffn % 4


@given(dimensions(), st.integers(1, 400))
def test_a_batchs_buffers_start_on_pages_and_hold_every_row(dims, ctas):
    plan = Plan(ShardingPlan(dims), ctas, MMA_ROWS, 256, batch_rows=MAX_BATCH, key_tile_values=4096)
    sizes = buffer_sizes(plan)
    assert all(start % PAGE_WORDS == 0 for start in vars(plan.buffers).values())
    assert min(sizes.values()) >= 0
    row_words = {
        **{it.reads.name: input_words(it.reads.width, MAX_BATCH) for it in dims.layer.phases if it.matrix},
        "qkv": (dims.heads + 2 * dims.kv_heads) * dims.head_dim,
        "head_input": input_words(dims.hidden, MAX_BATCH),
        "residual": dims.hidden,
        "partials": dims.heads * plan.attentions[0].group_splits * plan.attentions[0].partial_words,
    }
    assert all(sizes[name] >= MAX_BATCH * words for name, words in row_words.items())
    assert PeerBuffer(plan).section_words >= MAX_BATCH * dims.hidden
    assert MAX_BATCH * plan.attentions[0].group_splits < 256  # `Deal` sums the splits in a byte


@given(dimensions(), st.integers(1, 160), st.sampled_from(CHOICES["tile_width"]))
def test_folded_tiles_fill_a_stage_and_each_residual_row_has_one_cta_and_fits_the_peer_buffer(dims, ctas, width):
    plan, plain = (Plan(ShardingPlan(dims), ctas, 8, width, fold) for fold in (True, False))
    assert all(matrix.tile_rows * matrix.tile_width == 8 * width for matrix in plan.matrices)
    assert sum(matrix.cost for matrix in plan.matrices) <= sum(matrix.cost for matrix in plain.matrices)
    assert {it.matrix.tile_rows for it in plan.phases if it.op == "add"} == {plan.residual.tile_rows}
    assert PeerBuffer(plan).row_blocks_per_cta == in_python(tiled.row_block_count, plan.residual, 0)
    assert PeerBuffer(plan).section_words >= max(dims.hidden, 4)
