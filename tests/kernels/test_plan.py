"""How a plan assigns rows, streamed KV positions and buffers to CTAs."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from kogtune.kernels import plan as planning
from kogtune.kernels.common.sync.peer_buffer import PeerBuffer
from kogtune.kernels.dimensions import ceil_div
from kogtune.kernels.hopper import streamed_kv
from kogtune.kernels.hopper.config import CHOICES
from kogtune.kernels.plan import Plan, Tiled
from kogtune.kernels.sharding import ShardingPlan
from tests.support.builds import dimensions


@given(st.integers(1, 3000), st.sampled_from([1, 2]), st.integers(1, 160), st.sampled_from(CHOICES["warps"]))
def test_every_row_is_assigned_to_exactly_one_cta(outputs, parts, ctas, tile_rows):
    matrix = Tiled(outputs, 64, parts, tile_rows=tile_rows, tile_width=256, ctas=ctas)
    # The device functions are plain arithmetic, so they also run as Python.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "row_block_output", planning.row_block_output.fn)
        rows = [
            planning.row_block_start.fn(matrix, cta, block) + row
            for cta in range(ctas)
            for block in range(planning.row_block_count.fn(matrix, cta))
            for row in range(tile_rows)
            if planning.row_block_output(matrix, cta, block) + row < outputs
        ]
    assert sorted(rows) == list(range(matrix.rows))


@given(dimensions(), st.integers(1, 160), st.sampled_from([256, 2048]), st.integers(128, 9000), st.integers(0, 9000))
def test_every_streamed_position_is_read_once_by_a_split_that_is_merged(dims, ctas, width, position, oldest):
    plan, end = Plan(ShardingPlan(dims), ctas, 8, width, has_ring=True), position - 13
    assume(plan.streamed_splits)
    language = SimpleNamespace(where=lambda test, yes, no: yes if test else no, cdiv=ceil_div)
    taken = {head: [] for head in range(dims.kv_heads)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streamed_kv, "gl", language)
        patch.setattr(streamed_kv, "Share", lambda *fields: fields)
        for index in range(ctas):
            head, splits, tiles, newest, stride = streamed_kv._share.fn(
                SimpleNamespace(in_lane=index, plan=plan), oldest, end
            )
            assert tiles <= 0 or (index < plan.busy_ctas and 1 <= splits <= ceil_div(position, plan.tile_keys))
            taken[head] += [newest - tile * stride for tile in range(tiles)]
    wanted = [last - plan.tile_keys for last in range(end, oldest, -plan.tile_keys)]
    assert all(sorted(starts, reverse=True) == wanted for starts in taken.values())


def test_streaming_starts_at_a_position_beyond_the_stages_of_any_ring():
    """The producer runs up to a ring ahead, and can stream only positions that earlier steps have written."""
    assert min(CHOICES["stream_positions"]) > max(CHOICES["ring_kib"]) // min(CHOICES["copy_kib"])


@given(dimensions(), st.integers(1, 160))
def test_buffers_are_aligned_and_disjoint_and_idle_ctas_are_known(dims, ctas):
    plan = Plan(ShardingPlan(dims), ctas, 8, 256)
    assert all(start % 4 == 0 and start < end for start, end in pairwise(vars(plan.buffers).values()))
    assert plan.buffers.candidates - plan.buffers.activations >= dims.ffn + -dims.ffn % 4
    busy = [any(planning.row_block_count.fn(matrix, at) for matrix in plan.matrices) for at in range(ctas)]
    assert busy == [at < plan.busy_ctas for at in range(ctas)]


@given(dimensions(), st.integers(1, 160), st.sampled_from(CHOICES["tile_width"]))
def test_folded_tiles_fill_a_stage_and_each_residual_row_has_one_cta_and_fits_the_peer_buffer(dims, ctas, width):
    plan, plain = (Plan(ShardingPlan(dims), ctas, 8, width, fold) for fold in (True, False))
    assert all(matrix.tile_rows * matrix.tile_width == 8 * width for matrix in plan.matrices)
    assert sum(matrix.cost for matrix in plan.matrices) <= sum(matrix.cost for matrix in plain.matrices)
    assert {it.matrix.tile_rows for it in plan.phases if it.op == "add"} == {plan.residual.tile_rows}
    assert PeerBuffer(plan).row_blocks_per_cta == planning.row_block_count.fn(plan.residual, 0)
    assert PeerBuffer(plan).section_words >= max(dims.hidden, 4)
