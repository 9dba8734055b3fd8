"""How layers are dealt to page tables."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune.kernels.paging import PAGE_SIZE, CacheLayout, pages_for


@given(st.lists(st.sampled_from([0, 40, 2048]), min_size=1, max_size=24), st.integers(1, 6))
def test_each_layer_has_its_own_place_in_a_table_with_its_window_and_no_place_is_empty(pattern, repeats):
    layout = CacheLayout(windows := tuple(pattern * repeats))
    assert sorted(layout.places) == list(product(range(layout.tables), range(layout.layers_per_table)))
    assert len(layout.table_windows) == layout.tables <= len(pattern)
    assert tuple(layout.table_windows[table] for table, _ in layout.places) == windows


@pytest.mark.parametrize("window", [0, 4096])
def test_with_one_table_a_layers_place_is_its_number(window):
    """The kernels rely on this, and don't read `places` then."""
    assert CacheLayout((window,) * 5).places == tuple((0, layer) for layer in range(5))


def test_mixed_windows_get_as_few_tables_as_equal_groups_allow():
    assert CacheLayout((2048,) * 10 + (0,) * 5).table_windows == (0, 2048, 2048)


@given(st.integers(0, 1 << 20))
def test_the_pages_for_some_positions_hold_them_with_none_to_spare(positions):
    assert 0 <= pages_for(positions) * PAGE_SIZE - positions < PAGE_SIZE
